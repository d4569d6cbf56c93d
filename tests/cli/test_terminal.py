import pytest

from sgdjax.cli import terminal


@pytest.mark.parametrize(
    "seconds, said",
    [(30, []), (600, ["10 minutes", "9 minutes", "8 minutes", "1 minute"]), (36_000, ["10 hours"])],
)
def test_a_long_command_forecasts_its_end_without_a_terminal(capsys, seconds, said):
    now = 0
    report = terminal.progress(lambda: now)
    # The first 50 seconds go to the solve.
    for now in range(50 + min(seconds, 600 if seconds < 1000 else 20)):
        report(max(now - 50, 0) / seconds)
    assert capsys.readouterr().err.splitlines() == [f"About {wait} to go." for wait in said]
