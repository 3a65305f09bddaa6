import pytest

from handrail.engine.forms import form_of, read_answer
from handrail.errors import InvalidArguments


@pytest.mark.parametrize(
    "arguments",
    [
        {"question": "Password?"},
        {"question": "Please paste your API key."},
        {"question": "What is the card number, and the CVV?"},
        {"question": "Tell me your PIN"},
        {"question": "One more thing", "fields": {"access_token": "string"}},
        {"question": "One more", "fields": {"x": {"description": "your passphrase"}}},
    ],
)
def test_a_question_may_not_ask_for_a_credential(arguments):
    with pytest.raises(InvalidArguments, match="may not ask"):
        form_of(arguments)


@pytest.mark.parametrize(
    "question",
    [
        "Did you reset your password?",
        "Where should the password reset link go?",
        "Use the credit card ending in 1234?",
        "Shall I pin this ticket?",
    ],
)
def test_a_question_may_mention_one(question):
    assert form_of({"question": question})["type"] == "string"


@pytest.mark.parametrize(
    ("field", "typed", "value"),
    [
        ("integer", "12", 12),
        ("number", "0.5", 0.5),
        ("boolean", "Yes", True),
        ("string", "007", "007"),
        ("date", " 2026-03-01 ", "2026-03-01"),
        ("date-time", "2026-03-01T09:30:00Z", "2026-03-01T09:30:00Z"),
        ({"enum": ["aisle", "window"]}, "aisle", "aisle"),
    ],
)
def test_a_lone_field_takes_typed_text(field, typed, value):
    assert read_answer(form_of({"question": "?", "fields": {"x": field}}), typed) == {"x": value}


@pytest.mark.parametrize(
    ("field", "typed"),
    [
        ("integer", "1.5"),
        ("number", "NaN"),
        ("boolean", "maybe"),
        ("date", "2026-02-30"),
        ("date-time", "soon"),
        ("uri", "not a link"),
        ("email", "ana"),
        ({"enum": ["aisle"]}, "roof"),
    ],
)
def test_an_answer_of_the_wrong_type_is_refused(field, typed):
    with pytest.raises(InvalidArguments):
        read_answer(form_of({"question": "?", "fields": {"x": field}}), typed)
