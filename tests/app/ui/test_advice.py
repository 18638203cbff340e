import pytest

from boresight.app.ui.rendering import rewrite_cli_options

BOX_HINT = ' Use "How to read it".'


@pytest.mark.parametrize(
    ("fix", "shown"),
    [
        ("For feet, pass --column height_ft=Alt.", f"For feet, set height_ft=Alt.{BOX_HINT}"),
        ("Pass --label Best.", f"Set label=Best.{BOX_HINT}"),
        (
            "Pass --beams and --first-beam if so.",
            f"Set beams=… and first_beam=… if so.{BOX_HINT}",
        ),
        ("Pass a shorter --horizon.", "Ask for a shorter horizon."),
        ("Restore them, or train with --inputs gps.", "Restore them, or train with inputs gps."),
        ("Run `boresight train DATA --family enwar`.", None),
        ("Whoever starts the server can add a --data-root.", None),
        ("In vLLM, raise --max-model-len.", None),
        ("The pass is in my--flights.csv.", None),
    ],
)
def test_rewrite_cli_options_adapts_hints_to_ui(fix, shown):
    assert rewrite_cli_options(fix) == (shown or fix)
