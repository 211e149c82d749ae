"""One chat to text, with the spans that are trained: the assistant's replies, through the tokens that stop them."""

import copy
import re
from bisect import bisect_left
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from raypipe.chat.adapter import TemplateAdapter
from raypipe.chat.closing import last_tag
from raypipe.chat.inventory import Inventory, Item, is_printed, markers_in
from raypipe.chat.messages import REASONING, Message, check_speakers, is_trained
from raypipe.chat.parts import text_of
from raypipe.chat.reasoning import THINK_TAGS, split_inline
from raypipe.chat.records import Chat
from raypipe.chat.replies import REMEDY, Reply, ReplyFinder, shared_length
from raypipe.chat.segments import ChatSegment, is_ignored, plan_segments, refuse_lost
from raypipe.chat.template import CLOSE, ChatTemplate, Span, turn
from raypipe.chat.unusable import refuse_unless_ignored, unclear, unusable
from raypipe.config import SourceConfig
from raypipe.config.tokenizer import RESERVED_TEMPLATE_VARIABLES
from raypipe.errors import ConfigError, SampleError
from raypipe.tokenize.encoder import Encoder

Variables = Mapping[str, Any]

_SAMPLE = [turn(role, f"Turn {number}.") for number, role in enumerate(["user", "assistant"] * 2)]
_MOST_KEPT = 256


class Rendering(NamedTuple):
    text: str
    spans: list[Span]
    """The spans of the text that are trained."""
    messages: list[Message]
    variables: Variables


class ChatRenderer:
    """Renders chats with one template."""

    def __init__(self, template: ChatTemplate, encoder: Encoder, eos: str | None) -> None:
        self.template, self._encoder = template, encoder
        self.adapter = TemplateAdapter(template)
        self.finder: ReplyFinder | None = None
        """It is None only for a template that marks its replies, where they cannot be found in any other way."""
        self._shown: dict[str, dict[tuple[int, bool], frozenset[int] | None]] = {}
        """The answers that `segments.Shown` has given for each marked chat."""
        try:
            self.sample = self._examine_template(eos)
        except SampleError as error:
            raise ConfigError(f"The chat template cannot be used: a plain conversation {error.reason}") from None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_shown": {}}

    def using(self, template: ChatTemplate, finder: ReplyFinder | None) -> "ChatRenderer":
        """Gives a renderer that runs the same template in another way, and has remembered no rendering."""
        twin = copy.copy(self)
        twin.template, twin.finder, twin._shown = template, finder, {}
        return twin

    def _examine_template(self, eos: str | None) -> tuple[str, list[Span]]:
        text, marks = self.template.render_marked(_SAMPLE, {})
        try:
            finder = ReplyFinder(self.template, eos, self.adapter.sample_with_call())
            replies = finder.find(_SAMPLE, {}, text)
            self.finder = finder
        except SampleError:
            if not self.template.is_marked:
                raise
            replies = []
        spans = marks if self.template.is_marked else [(reply.start, reply.stop) for reply in replies]
        shown = [re.findall(r"Turn \d", text[start:stop]) for start, stop in spans]
        # A template may mark only some replies, or one reply in several parts.
        if spans and list(filter(None, shown)) not in ([["Turn 1"], ["Turn 3"]], [["Turn 1"]], [["Turn 3"]]):
            raise unusable(f"does not show each reply once and apart from the other turns. {REMEDY}")
        self._marks_every_reply = self.template.is_marked and len(list(filter(None, shown))) == 2
        self._sample_fault = self._stop_fault(text, *spans[-1]) if spans else None
        """Why a plain reply would not teach the model to stop. It serves replies that are not looked at one by one."""
        return text, spans

    def _stop_fault(self, text: str, start: int, stop: int) -> str | None:
        closing = text[max(start, stop - 100) : stop].rstrip()
        if closing.endswith(CLOSE) or (
            (tag := last_tag(closing)) and self._encoder.reference.token_to_id(tag) is not None
        ):
            return None
        if tag:
            return (
                f"has a reply that the chat template ends with {tag}, which is no token of the vocabulary, so "
                "generation cannot stop there. Use the tokenizer that goes with the template, or add the token to it."
            )
        where = " inside its {% generation %} block" if self.template.is_marked else ""
        return (
            f"has a reply after which the chat template prints no stop token{where}, so the model would not learn to "
            "stop. Give a tokenizer.chat_template that prints the model's stop token there."
        )

    def render(self, chat: Chat, source: SourceConfig, parsed: frozenset[str]) -> list[Rendering]:
        """Renders each segment. `parsed` has the special tokens that get their ids where the chat spells them."""
        messages, variables = self._admit(chat, parsed)
        text, marks = self.template.render_marked(messages, variables)

        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        allowed = {number for number in numbers if _may_train(chat.messages[number], source)}
        first = max([chat.prompt_length, *(numbers[-1:] if source.train_on == "last" else [])])
        wanted = {number for number in allowed if number >= first or source.train_on == "all"}
        segments, printed = self._plan(chat, wanted, source)

        renderings: list[Rendering] = []
        trained = set().union(*(segment.replies for segment in segments))
        for segment in segments:
            own = messages[: segment.stop]
            own_text, own_marks = (
                (text, marks) if len(own) == len(messages) else self.template.render_marked(own, variables)
            )
            if source.train_on == "all":
                spans = self._all_spans(own, variables, own_text, trained, trained - segment.replies, source)
            else:
                spans = self._reply_spans(own, variables, own_text, own_marks, segment.replies, source)
            rendering = Rendering(own_text, spans, own, variables)
            if segment.needs_prompt and source.train_on != "all":
                rendering = self._after_prompt(rendering, renderings)
            renderings.append(rendering)

        self._check_printed(printed, text, renderings, trained, source, parsed)
        return renderings

    def render_input(
        self, chat: Chat, source: SourceConfig, parsed: frozenset[str], as_prompt: bool
    ) -> list[Rendering]:
        """Renders a chat of which no token is trained. As a prompt it loses its last reply, if it ends in one."""
        if as_prompt and chat.messages[-1]["role"] == "assistant":
            chat = chat._replace(messages=chat.messages[:-1])
        if not chat.messages:
            return []
        messages, variables = self._admit(chat, parsed)
        text = self.template.render(messages, variables, as_prompt)
        self._check_printed(self._plan(chat, set(), source)[1], text, [], set(), source, parsed)
        return [Rendering(text, [], messages, variables)]

    def _admit(self, chat: Chat, parsed: frozenset[str]) -> tuple[list[Message], Variables]:
        if reserved := RESERVED_TEMPLATE_VARIABLES & chat.variables.keys():
            raise unusable(f"has chat_template_kwargs that set {min(reserved)}, which raypipe sets. Remove it.")
        check_speakers(chat.messages, self.template.source)
        return self._prepare(chat.messages, chat.tools, chat.variables, parsed)

    def _plan(self, chat: Chat, wanted: set[int], source: SourceConfig) -> tuple[list[ChatSegment], list[Item]]:
        inventory = Inventory(chat.messages, chat.tools, self.template.source)
        if len(self._shown) >= _MOST_KEPT:
            self._shown = {}
        known = self._shown.setdefault(repr([inventory.messages, inventory.tools, chat.variables]), {})
        shown = partial(self._find_markers, known, inventory, chat.variables)
        return plan_segments(chat.messages, inventory.items, wanted, shown, source)

    def _check_printed(
        self,
        items: list[Item],
        text: str,
        renderings: list[Rendering],
        trained: set[int],
        source: SourceConfig,
        parsed: frozenset[str],
    ) -> None:
        """Look for the text of each item in the whole chat's `text` or in a segment's."""
        everything = "".join([text, *(one.text for one in renderings if one.text is not text)])
        as_rendered = partial(self._as_rendered, parsed)
        for item in items:
            if not is_printed(item.value, everything, as_rendered) and not is_ignored(item, source):
                refuse_lost(item)
        reasoning = [item.value for item in items if item.number in trained and REASONING in item.names]
        if reasoning and self._marks_every_reply:
            marked = "".join(one.text[start:stop] for one in renderings for start, stop in one.spans)
            if not is_printed(reasoning, marked, as_rendered):
                reason = (
                    "has reasoning that the chat template prints outside its {% generation %} block, where it is not "
                    "trained. The template may need `enable_thinking: true` in tokenizer.chat_template_kwargs."
                )
                refuse_unless_ignored(source, reason, REASONING)

    def _prepare(
        self, messages: list[Message], tools: Any, variables: Variables, parsed: frozenset[str]
    ) -> tuple[list[Message], Variables]:
        """Gives the chat in the shapes that the template prints, with the control tokens that it spells broken up."""
        variables = {name: value for name, value in variables.items() if value is not None}
        if tools:
            variables["tools"] = self.adapter.adapt_tools(tools)
        guarded = []
        for message in self.adapter.adapt(messages):
            has_tags = message["role"] == "assistant" and split_inline(message)
            guarded.append(self.template.guard(message, parsed.union(THINK_TAGS) if has_tags else parsed))
        return guarded, self.template.guard(variables, parsed)

    def _as_rendered(self, parsed: frozenset[str], text: str) -> str:
        return self.template.as_rendered(self.template.guard(text, parsed.union(THINK_TAGS)))

    def _find_markers(
        self,
        known: dict[tuple[int, bool], frozenset[int] | None],
        inventory: Inventory,
        variables: Variables,
        stop: int,
        prompt: bool,
    ) -> frozenset[int] | None:
        if (stop, prompt) not in known:
            marked = self._prepare(inventory.messages[:stop], inventory.tools, variables, frozenset())
            text = self.template.attempt(*marked, prompt)
            known[stop, prompt] = None if text is None else markers_in(text)
        return known[stop, prompt]

    def _after_prompt(self, rendering: Rendering, earlier: list[Rendering]) -> Rendering:
        """The segment's last reply, after the very prompt that it has at inference.

        If that prompt starts with the last of the `earlier` segments, this one takes that segment's place.
        """
        text, spans, messages, variables = rendering
        prompt = self.template.render(messages[:-1], variables, prompt=True)
        asked, bare = (self.template.render(_SAMPLE[:1], variables, flag) for flag in (True, False))
        header = asked[shared_length(asked, bare) :]
        at = text.rfind(header, 0, spans[0][0] + len(header)) if spans else -1
        if at < 0 or not header or not prompt.endswith(header):
            raise unclear(
                f"has a reply (message {len(messages) - 1}) that the chat template does not print after the reasoning "
                "which comes before it at inference.",
                ignore=[REASONING],
            )
        shift = len(prompt) - (at + len(header))
        text = prompt + text[at + len(header) :]
        spans = [(max(start + shift, len(prompt)), stop + shift) for start, stop in spans]
        if earlier and earlier[-1].spans and prompt.startswith(earlier[-1].text[: earlier[-1].spans[-1][1]]):
            spans = earlier.pop().spans + spans
        return rendering._replace(text=text, spans=spans)

    def _reply_spans(
        self,
        messages: list[Message],
        variables: Variables,
        text: str,
        marks: list[Span],
        wanted: set[int],
        source: SourceConfig,
    ) -> list[Span]:
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        if self.template.is_marked:
            _refuse_unstopped(self._sample_fault, source)
            if len(wanted) == len(numbers):
                return marks
            # A block belongs to the last reply that starts before its end.
            starts = [reply.start for reply in self._find(messages, variables, text)]
            return [mark for mark in marks if numbers[max(bisect_left(starts, mark[1]) - 1, 0)] in wanted]
        spans = []
        for number, reply in zip(numbers, self._find(messages, variables, text)):
            if number in wanted:
                spans += reply.spans
                if number + 1 not in numbers:  # A template may join a reply to one that follows it.
                    _refuse_unstopped(self._stop_fault(text, reply.end, reply.stop), source)
        return spans

    def _all_spans(
        self,
        messages: list[Message],
        variables: Variables,
        text: str,
        trained: set[int],
        elsewhere: set[int],
        source: SourceConfig,
    ) -> list[Span]:
        """Covers the text after the replies that are trained `elsewhere`, but for replies that are not `trained`."""
        _refuse_unstopped(self._sample_fault, source)
        numbers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        is_whole = trained.issuperset(numbers) and elsewhere.isdisjoint(numbers)
        replies = dict(zip(numbers, [] if is_whole else self._find(messages, variables, text)))
        start = max((reply.stop for number, reply in replies.items() if number in elsewhere), default=0)
        cuts = [one.spans for number, one in replies.items() if number not in trained and one.start >= start]
        edges = [start, *chain.from_iterable(chain.from_iterable(cuts)), len(text)]
        return list(zip(edges[::2], edges[1::2]))

    def _find(self, messages: list[Message], variables: Variables, text: str) -> list[Reply]:
        if not self.finder:
            raise unusable(
                "is to be trained on some replies only, but which of the chat template's {% generation %} blocks are "
                "theirs is unclear. Make that choice in the template."
            )
        return self.finder.find(messages, variables, text)


def reference_of(chat: Chat) -> Any:
    """The reply that a prompt loses: its text, or the whole message if it calls tools. None if it ends in no reply."""
    if len(chat.messages) < 2 or (last := chat.messages[-1])["role"] != "assistant":
        return None
    return last if "tool_calls" in last else text_of(last["content"])


def _may_train(reply: Message, source: SourceConfig) -> bool:
    """An empty reply would teach the model to stop at once."""
    is_empty = not str(text_of(reply["content"])).strip() and reply.keys().isdisjoint({REASONING, "tool_calls"})
    return is_trained(reply) and (not is_empty or source.empty_replies == "train")


def _refuse_unstopped(fault: str | None, source: SourceConfig) -> None:
    if fault:
        refuse_unless_ignored(source, fault, "stop_token")
