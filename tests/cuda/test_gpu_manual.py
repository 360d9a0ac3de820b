from tests.support import manual


def test_the_examples_in_the_manual_run(stand_in):
    done = stand_in(manual.code("cuda.md") + "assert y.numpy().shape == (1, 3) and cubin")
    assert done.returncode == 0, done.stderr
    assert "__global__" in done.stdout
