import pytest

from sgdjax.cli.spelling import with_options
from sgdjax.datasets.messages import option


@pytest.mark.parametrize(
    ("python", "command"),
    [
        (f"Use {option('missing', 'drop')}.", "Use --missing drop."),
        (f"{option('header', False)} or {option('skip_rows')}", "--no-header or --skip-rows"),
        (option("drop", "mass (g)"), "--drop 'mass (g)'"),
        (option("drop", "it's"), """--drop 'it'"'"'s'"""),
        ("batch_size 9 is too large", "--batch-size 9 is too large"),
        ("Use a numeric learning_rate.", "Use a numeric --learning-rate."),
        ("bounds=True does not apply: pass test=.", "--bounds does not apply: pass --test."),
        ("Use metrics=['loss', 'accuracy'].", "Use --metrics loss,accuracy."),
        ("as in test=0.2.", "as in --test 0.2."),
        ("Choose loss, or give a function as {'name': function}.", "Choose loss."),
        ("Give a number, or pass what you know to sj.theory.constants.", "Give a number."),
    ],
)
def test_arguments_become_options(python, command):
    assert with_options(python) == command


@pytest.mark.parametrize(
    "message",
    ["the table's column 'my learning_rate here'", "Cannot open batch_size.csv or a/batch_size."],
)
def test_users_names_are_left_alone(message):
    assert with_options(message) == message
