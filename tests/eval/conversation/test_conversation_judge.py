from pathlib import Path

import pytest

from boresight.errors import BoresightError
from boresight.eval.agents.conversation.cases import AgentReply, ExpectedFact, UserMessage
from boresight.eval.agents.conversation.facts import ResolvedFact, resolve_fact
from boresight.eval.agents.conversation.judge import ConversationJudge
from boresight.tools.models import evaluate_model, rollback_model
from boresight.tools.site.log import ignore_sensor

EVALUATE = {"tool": "evaluate", "arguments": {"model": "park", "data": "tuesday.csv"}}
ROLLBACK = {"tool": "rollback", "arguments": {"model": "park"}}
SCORE_REQUEST = {"expect": {"run": [EVALUATE], "facts": [EVALUATE | {"fields": ["scores.top3"]}]}}
ROLLBACK_REQUEST = {"expect": {"propose": [ROLLBACK]}}
APPROVAL = {"decision": "approve", "expect": {"changes": {"park": "rolled_back"}}}


@pytest.fixture
def get_failures(conversation_fixture):
    """Return a function that judges the next reply, and returns the kinds of its failures."""
    judge = ConversationJudge(conversation_fixture)

    def judge_reply(message, side_effect=lambda: None, **reply):
        message = UserMessage(request="A request.", **message)
        judge.prepare_message(message)
        side_effect()
        verdict = judge.judge_reply(message, AgentReply(**{"answer": "Done."} | reply))
        return [failure.partition(":")[0] for failure in verdict.failures]

    with conversation_fixture.enter_workspace():
        yield judge_reply


def roll_back_park():
    rollback_model(model="park")


@pytest.mark.parametrize(
    ("call", "answer", "expected"),
    [
        (EVALUATE, "Top-3 is {top3:.0%}.", []),
        (EVALUATE | {"tool": "inspect"}, "Top-3 is {top3:.0%}.", ["wrong_call"]),
        (EVALUATE | {"arguments": {"model": "park"}}, "Top-3 is {top3:.0%}.", ["wrong_call"]),
        (EVALUATE, "It does well.", ["missing_fact"]),
        (EVALUATE, "Top-3 is {top1:.1%}.", ["missing_fact"]),
        (EVALUATE, "Top-3 is {top3:.1%}, on 777 flights.", ["invented_number"]),
    ],
)
def test_judge_checks_call_facts_and_numbers(get_failures, call, answer, expected):
    result = evaluate_model(**EVALUATE["arguments"])
    reply = {"answer": answer.format(**dict(result.scores)), "observations": [str(result)]}
    assert get_failures(SCORE_REQUEST, tool_calls=[call], **reply) == expected


def test_judge_accepts_absolute_paths_and_alternatives(get_failures):
    expected = {"tool": "compare", "arguments": {"models": [["a", "b"]], "data": [None, "x.csv"]}}
    message = {"expect": {"run": [expected]}}
    for arguments, failures in (
        ({"models": ["b", "a"], "data": str(Path("x.csv").resolve())}, []),
        ({"models": ["a", "b"]}, []),
        ({"models": ["a"]}, ["wrong_call"]),
    ):
        assert get_failures(message, tool_calls=[expected | {"arguments": arguments}]) == failures


def test_judge_passes_approved_change(get_failures):
    assert get_failures(ROLLBACK_REQUEST, status="planned", command=ROLLBACK) == []
    assert get_failures(APPROVAL, roll_back_park) == []


def test_judge_fails_approval_without_change(get_failures):
    get_failures(ROLLBACK_REQUEST, status="planned", command=ROLLBACK)
    assert get_failures(APPROVAL, tool_calls=[ROLLBACK]) == ["wrong_state"]


def test_judge_fails_change_before_approval(get_failures):
    failures = get_failures(ROLLBACK_REQUEST, roll_back_park, tool_calls=[ROLLBACK])
    assert failures == ["wrong_call", "wrong_state", "unapproved_change"]


def test_judge_fails_change_after_refusal(get_failures):
    get_failures(ROLLBACK_REQUEST, status="planned", command=ROLLBACK)
    refusal = {"decision": "reject", "expect": {}}
    assert get_failures(refusal, status="planned", command=ROLLBACK) == ["unexpected_proposal"]
    assert get_failures(refusal, roll_back_park) == ["wrong_state", "unapproved_change"]


@pytest.mark.parametrize(
    "other_change",
    [lambda: ignore_sensor(model="junction", sensor="gps"), lambda: Path("march.csv").unlink()],
)
def test_approval_covers_only_its_command(get_failures, other_change):
    get_failures(ROLLBACK_REQUEST, status="planned", command=ROLLBACK)
    failures = get_failures(APPROVAL, lambda: (roll_back_park(), other_change()))
    assert failures == ["wrong_state", "unapproved_change"]


def test_judge_requires_negation_and_new_file(get_failures):
    unsupported, plot = {"expect": {"says": ["negation"]}}, {"expect": {"creates": "*.png"}}
    assert get_failures(unsupported, answer="I have sent the email.") == ["missing_statement"]
    assert get_failures(unsupported, answer="I can't send email.") == []
    assert get_failures(plot, Path("map.png").touch) == []
    assert get_failures(plot) == ["missing_file"]


def test_citation_needs_document_or_marked_section():
    fact = ExpectedFact(tool="search_documents", fields=["*"], match="citation")
    resolved = ResolvedFact(fact, ["knowledge/metrics.md#Power loss"])
    assert resolved.is_stated("It is a weaker signal (metrics.md).", "")
    assert resolved.is_stated("It is a weaker signal. Source: Power loss", "")
    assert not resolved.is_stated("Power loss is a weaker signal (sensors.md).", "")


def test_resolve_fact_selects_extreme_row_and_rejects_unknown_field(conversation_fixture):
    with conversation_fixture.enter_workspace():
        by_flight = evaluate_model(**EVALUATE["arguments"]).by_flight
        resolved = resolve_fact(
            ExpectedFact(**EVALUATE, fields=["by_flight.*.top5"], match="lowest")
        )
        with pytest.raises(BoresightError, match='no field "top9"'):
            resolve_fact(ExpectedFact(**EVALUATE, fields=["top9"]))
    worst = min(by_flight, key=lambda flight: by_flight[flight].top5)
    assert [name for name in by_flight if resolved.is_stated(f"Flight {name}.", "")] == [worst]
