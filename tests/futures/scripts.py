import textwrap

IMPORTS = "from zmqdist.futures import *\nimport itertools\n"


def write(box, text):
    return box.write(IMPORTS + textwrap.dedent(text), zmqdist=True)


def output_of(box, text, **options):
    """Of a script that must end well, quietly, and with no file left."""
    result = box.python(write(box, text), **options)
    assert (result.returncode, result.stderr, box.leftovers()) == (0, "", []), result.stderr
    return result.stdout.strip()
