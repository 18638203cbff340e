import pytest

from boresight.eval.agents.conversation.numbers import contains_value, find_unsupported_numbers

SOURCES = ['{"top3": 0.6512, "loss_db": 1.204, "rows": 1050, "beams": [60,61]}', "held 93.1%"]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("Top-3 is 65.1%, or 65%, with a loss of 1.2 dB over 1,050 rows.", []),
        ("Der Wert ist 65,1 % bei 1.050 Zeilen und 1,20 dB.", []),
        ("Il y a 1 050 lignes, et 65 pour cent.", []),
        ("From 65 to 93%; the share is 0.931; beams 60, 61.", []),
        ("1. Run week_12.csv on 5G.\n2. See runs/20270108-1408/plot.png [1].", []),
        ("Top-3 is 66%.", ["66"]),
        ("Top-3 is 65.3%, with 1.3dB.", ["65.3", "1.3"]),
        ("There are 65 flights.", ["65"]),
        ("It misses 34.9% of the time.", ["34.9"]),
        ("Beams 60,61,62.", ["60,61,62"]),
    ],
)
def test_find_unsupported_numbers(answer, expected):
    assert find_unsupported_numbers(answer, SOURCES) == expected


@pytest.mark.parametrize(
    ("answer", "value", "expected"),
    [
        ("It is right 93 % of the time.", 0.9312, True),
        ("Es sind acht Flüge.", 8, True),
        ("It needs 9 beams.", 8, False),
        ("It scores 8% on top-8.", 8, False),
        ("Version 1 has no top-1 score.", 0.9312, False),
    ],
)
def test_contains_value(answer, value, expected):
    assert contains_value(answer, value) is expected
