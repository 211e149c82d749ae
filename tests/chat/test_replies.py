import jinja2
import pytest

from raypipe import DataError
from tests.tokenize.tiny import CALLS, PROMPT, TEMPLATE, call, reply, result, user

pytestmark = pytest.mark.model

TWO = [user(), reply("A"), user(), reply("B")]
WITH_CALL = [user(), call({}), result(), reply()]
THINKING = """{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}
{% set ns.asked = loop.index %}{% endif %}{% endfor %}{% for m in messages %}<{{ m.role }}>
{%- if m.role == 'assistant' and loop.index > ns.asked %}({{ m.thinking }}){% endif %}{{ m.content }}"""
THINKING += CALLS + "<eos>{% endfor %}" + PROMPT
NAMES_THE_CALLER = """{% for m in messages %}<{{ m.role }}>
{%- if m.role == 'tool' %}{{ messages[loop.index0 - 1].tool_calls[0].function.name }}:{% endif %}{{ m.content }}"""
NAMES_THE_CALLER += CALLS + "{{ '<end>' if m.tool_calls else '<eos>' }}{% endfor %}" + PROMPT
RESULT_INSIDE_CALL = "{% for m in messages %}{% if m.role != 'tool' %}<{{ m.role }}>" + CALLS
RESULT_INSIDE_CALL += """{% if m.tool_calls %}<tool>{{ loop.nextitem.content if loop.nextitem }}{% endif %}
{{- m.content }}{{ '<eos>' if m.content }}{% endif %}{% endfor %}"""


def marked(condition="true", inside="<eos>", outside=""):
    return (
        f"{{% for m in messages %}}<{{{{ m.role }}}}>{{% if m.role == 'assistant' and {condition} %}}{{% generation %}}"
        f"{{{{ m.content }}}}{inside}{{% endgeneration %}}{outside}{{% else %}}{{{{ m.content }}}}<eos>{{% endif %}}"
        "{% endfor %}"
    )


@pytest.mark.parametrize(
    ("closing", "ending", "first", "last"),
    [
        ("<eos>", "", "«A<eos>»", "«B<eos>»"),
        ("<end><eos>", "", "«A<end><eos>»", "«B<end><eos>»"),
        ("<end><turn>", "", "«A<end><turn>»", "«B<end><turn>»"),
        ("<eos><end>", "", "«A<eos>»<end>", "«B<eos>»<end>"),
        ("[/R]<eos>", "", "«A[/R]<eos>»", "«B[/R]<eos>»"),
        ("<end>", "<eos>", "«A<end>»", "«B<end><eos>»"),
        ("{{ '<eos>' if loop.last else '<end>' }}", "", "«A<end>»", "«B<eos>»"),
    ],
)
def test_a_reply_is_trained_through_its_stop_token(chat, closing, ending, first, last):
    body = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% if m.role == 'assistant' %}"
    found = chat(TWO, body + closing + "{% endif %}{% endfor %}" + ending)
    assert found.texts == [f"<user>Q<assistant>{first}<user>Q<assistant>{last}"]


def test_the_header_that_ends_every_chat_is_no_closing(chat):
    template = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}<turn>assistant:"
    assert chat(TWO[:2], template).texts == ["<turn>user:Q<end><turn>assistant:«A<end>»<turn>assistant:"]


def test_with_no_closing_the_next_speakers_token_is_trained(chat):
    template = TEMPLATE.replace("<eos>", "")
    found = chat([*WITH_CALL, user()], template)
    assert found.texts == ["<user>Q<assistant>«f{}<tool>»R<assistant>«A<user>»Q"]
    with pytest.raises(DataError, match="prints no stop token"):
        chat(TWO[:2], template)
    assert chat(TWO[:2], template, ignore="stop_token").texts == ["<user>Q<assistant>«A»"]


def test_a_users_own_tag_is_not_taken_for_the_next_speakers_token(chat):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert chat([user(), reply(), user("<b>Q")], template, ignore="stop_token").texts == ["Q«A»<b>Q"]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (NAMES_THE_CALLER, WITH_CALL, "«f{}<end>»<tool>f:R<eos><assistant>«A<eos>»"),
        (RESULT_INSIDE_CALL, WITH_CALL, "«f{}<tool>»R<assistant>«A<eos>»"),
        (RESULT_INSIDE_CALL, [user(), call({}, content="C"), result()], "«f{}<tool>»R«C<eos>»"),
        (
            THINKING,
            [user(), call({}, thinking="T"), result(), reply()],
            "«(T)f{}<eos>»<tool>R<eos><assistant>()«A<eos>»",
        ),
        (THINKING.replace(PROMPT, PROMPT.replace(">", ">()")), [user(), reply(thinking="T")], "(«T)A<eos>»"),
    ],
)
def test_calls_and_reasoning_are_trained_and_results_are_not(chat, template, messages, expected):
    assert chat(messages, template).texts == ["<user>Q<eos><assistant>" + expected]


@pytest.mark.parametrize("template", [TEMPLATE, marked(), marked(inside="{% endgeneration %}{% generation %}<eos>")])
def test_choosing_replies_with_markers_and_without(chat, template):
    chosen = "<user>Q<eos><assistant>{}<user>Q<eos><assistant>{}".format
    assert chat(TWO, template, train_on="last").texts == [chosen("A<eos>", "«B<eos>»")]
    assert chat([*TWO[:3], reply("B", weight=0)], template).texts == [chosen("«A<eos>»", "B<eos>")]
    assert chat(TWO, template, train_on="all").texts == [f"«{chosen('A<eos>', 'B<eos>')}»"]


@pytest.mark.parametrize("condition", ["loop.last", "m.good"])
def test_a_template_may_mark_only_some_replies(chat, condition):
    found = chat([*TWO[:3], reply("B", good=True)], marked(condition))
    assert found.texts == ["<user>Q<eos><assistant>A<eos><user>Q<eos><assistant>«B<eos>»"]


def test_markers_that_leave_out_the_stop_token_are_refused(chat):
    template = marked(inside="", outside="<eos>")
    with pytest.raises(DataError, match="no stop token inside its {% generation %} block"):
        chat(TWO[:2], template)
    assert chat(TWO[:2], template, ignore="stop_token").texts == ["<user>Q<eos><assistant>«A»<eos>"]


def test_a_reply_that_cannot_be_placed_is_refused(chat):
    template = "{% for m in messages %}{{ m.mood }}{% endfor %}" + TEMPLATE
    with pytest.raises(DataError, match="message 1.* unclear"):
        chat([user(), reply(mood="calm")], template)


@pytest.mark.parametrize(
    ("template", "opening", "turns", "expected"),
    [
        (TEMPLATE, [], TWO[:2], "<user>Q<eos><assistant>«A<eos>»"),
        (THINKING, [], WITH_CALL, "<user>Q<eos><assistant>«f{}<eos>»<tool>R<eos><assistant>«A<eos>»"),
        (THINKING, [user()], [call({}, thinking="T"), result()], "<assistant>«(T)f{}<eos>»<tool>R<eos>"),
        (NAMES_THE_CALLER, [user()], WITH_CALL[1:3], "<assistant>«f{}<end>»<tool>f:R<eos>"),
    ],
)
def test_the_work_grows_in_proportion_to_the_turns(chat, monkeypatch, template, opening, turns, expected):
    sizes, render = [], jinja2.Template.render

    def count_messages(compiled, *given, **named):
        sizes.append(len(dict(*given, **named)["messages"]))
        return render(compiled, *given, **named)

    monkeypatch.setattr(jinja2.Template, "render", count_messages)
    work = []
    for count in 30, 120:
        sizes.clear()
        assert chat(opening + turns * count, template).texts[0].count(expected) >= count - 1
        work.append(sum(sizes))
    # Four times the turns would take sixteen times the work if the whole chat were rendered for each reply.
    assert work[1] < 8 * work[0]


def test_a_long_chat_is_right_where_the_template_numbers_its_turns(chat):
    template = TEMPLATE.replace("<{{ m.role }}>", "{{ loop.index }}<{{ m.role }}>")
    expected = "".join(f"{n}<user>Q<eos>{n + 1}<assistant>«f{{}}<eos>»" for n in range(1, 24, 2))
    assert chat([user(), call({})] * 12, template).texts == [expected]
