import subprocess
import sys

import numpy as np

from tests.examples.running import EXAMPLES
from tests.jobs import needs


@needs("sklearn")
def test_the_nearest_neighbour_is_scikit_learns():
    from sklearn.datasets import load_digits
    from sklearn.neighbors import KNeighborsClassifier

    command = [sys.executable, EXAMPLES / "neighbours.py"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    images, labels = load_digits(return_X_y=True)
    right = np.sum(KNeighborsClassifier(1).fit(images, labels).predict(None) == labels)
    assert len(lines) == 5 and lines[0] == f" 1 neighbours: {right} of 1797 right"
