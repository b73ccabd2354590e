"""A property of the user's own, under pytest's -n."""

PROPERTY = """
    import gradfuzz
    from gradfuzz.strategies import cases

    @gradfuzz.for_all(cases, ops=["relu", "silu"])
    def test_never_negative(case, device):
        assert not (device.run(case)["output"] < 0).any()
"""


def test_all_workers_report_on_one_run(here):
    name = here.write("test_mine.py", PROPERTY)
    options = "--fuzz-target cpu --fuzz-ops relu,silu --fuzz-cases 10 --fuzz-max-elements 16"
    done = here.pytest(f"{name} {options} -n 1")
    assert (done.status, "1 failed, 1 passed" in done.output) == (1, True), done.output
    assert done.output.splitlines()[-1].startswith("1 new finding")
