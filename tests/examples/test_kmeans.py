import re

import numpy as np
import pytest

from tests.examples.running import run_example
from tests.jobs import needs

pytestmark = needs("sklearn")


def lloyd(points, clusters):
    from sklearn.cluster import KMeans

    return KMeans(clusters, init=points[:clusters], n_init=1, tol=0, algorithm="lloyd").fit(points)


def test_the_digits_get_scikit_learns_labels_and_travel_through_a_segment(tmp_path):
    from sklearn.datasets import load_digits

    points = load_digits().data
    expected = lloyd(points, 10)

    printed = run_example("kmeans.py", "--output", tmp_path / "labels.npy").stdout

    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), expected.labels_)
    assert float(re.search(r"inertia (\S+)", printed)[1]) == pytest.approx(expected.inertia_)
    through_segment = re.search(r"segment: \d+ calls, ([\d,]+) bytes", printed)[1]
    assert int(through_segment.replace(",", "")) >= points.nbytes


def test_a_named_file_is_clustered(tmp_path):
    points = np.asfortranarray(np.random.default_rng(0).normal(size=(101, 3)))
    np.save(tmp_path / "my points.npy", points)

    arguments = tmp_path / "my points.npy", "--clusters", "4", "--output", tmp_path / "labels.npy"
    run_example("kmeans.py", *arguments, ranks=3)

    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), lloyd(points, 4).labels_)


def test_a_missing_file_ends_the_job_with_its_name_and_no_traceback(tmp_path):
    done = run_example("kmeans.py", tmp_path / "absent.npy", ranks=2, check=False)

    assert done.returncode == 1
    assert "cannot read" in done.stderr and "absent.npy" in done.stderr
    assert "Traceback" not in done.stderr


def test_points_far_from_the_origin_get_the_same_labels(tmp_path):
    points = np.random.default_rng(0).normal(size=(90, 2)) + 20 * (np.arange(90) % 3)[:, None]
    np.save(tmp_path / "far.npy", points + 1.7e9)

    arguments = tmp_path / "far.npy", "--clusters", "3", "--output", tmp_path / "labels"
    run_example("kmeans.py", *arguments, ranks=1)

    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), np.arange(90) % 3)


def test_a_csv_and_an_unwritable_output_are_refused_before_any_work(tmp_path):
    (csv := tmp_path / "points.csv").write_text("1,2\n3,4\n")
    for options, problem in [([], "not a .npy file"), (["--output", csv / "x"], "cannot write")]:
        done = run_example("kmeans.py", csv, *options, ranks=1, check=False)
        assert (done.returncode, done.stdout, problem in done.stderr) == (1, "", True)
