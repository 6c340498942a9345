"""A reply as plain text, and the places in it that name a choice.

Every pattern here looks at a bounded stretch of text, so time is linear in the reply's length.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_HAN = "\u3400-\u9fff"
# A letter or digit of a script that puts spaces between its words.
ALNUM = rf"[^\W_{_HAN}]"
_TOKEN = re.compile(rf"{ALNUM}+|\S")
_WORD = re.compile(rf"{ALNUM}+|[{_HAN}]")
_MARKUP = re.compile(
    r"(?<!\d)\*|\*(?!\d)|[`$\"“”「」]|(?<!\w)['_]{1,3}|['_]{1,3}(?!\w)|\\[()\[\]]"
    r"|</?(?:b|i|p|em|strong|answer)>|^ ?(?:#{1,6}|[->•]) ",
    re.MULTILINE,
)
_PUNCTUATION = str.maketrans("。’‘−–—", ".''---")


def plain(text: str) -> str:
    """`text` without markup, full-width characters or runs of spaces."""
    text = unicodedata.normalize("NFKC", text).translate(_PUNCTUATION)
    text = re.sub(r"\\(?:text|math)[a-z]{0,4}\{([^{}]{0,300})\}", r"\1", text)
    text = re.sub(r"\\boxed\{((?:[^{}]|\{[^{}]{0,50}\}){0,300})\}", r"\nfinal answer: \1\n", text)
    text = _MARKUP.sub("", re.sub(r"[^\S\n]+", " ", text))
    return "\n".join(" ".join(line.split()) for line in text.split("\n")).strip()


def spoken(response: str) -> str:
    """The plain text outside the model's thinking. A reply still thinking has said nothing."""
    said = re.split(r"</think(?:ing)?>", response)[-1]
    return plain(re.split(r"<think(?:ing)?>", said)[0])


def before(text: str, at: int) -> str:
    """The stretch of `text` that ends at `at`. The start of the text looks like a new line."""
    return text[at - 80 : at] if at >= 80 else "\n" + text[:at]


@dataclass(frozen=True)
class Mention:
    """A span that names choices: more than one where it lists them or could mean either."""

    start: int
    end: int
    choices: frozenset[int]
    labelled: bool = False


# Words that announce an answer. Each pattern is searched for in the text before a mention.
ANNOUNCED = re.compile(
    r"(?:\b(?:answer|choice|option|(?:correct|right|best) \w+)(?: to [^.\n]{1,40}?| here)?"
    r"(?:(?: is| (?:would|should|must|will) be)\b[:,]?| ?[:=-])"
    r"|\b(?:I|I'd|I'll|we)(?: would| will)? (?:choose|chose|pick|select|say|go with):?"
    r"|(?:答案|选项)(?:应该?)?(?:[是为]:?|:)|选择?:?)"
    r"(?:\s{0,3}(?:the|an?|therefore|clearly|probably|most likely|that|actually)\b,?){0,2}\s{0,3}\Z",
    re.IGNORECASE,
)
JOINER = re.compile(
    r"[.,]? ?(?:[,/&、;和或与]|或者|and/or|and|n?or) ?(?:(?:maybe|the|an?) )?", re.I
)
_NEW_SENTENCE = re.compile(r"(?:\n|[.!?] |(?<!\d)[.!?])(?:(?:so|both|either|maybe),? )?\Z", re.I)
_AFTER_VERB = re.compile(r"(?:\b(?:is|be|it's|think)|[:是]) ?\Z")

_LABEL = re.compile(
    rf"(?P<noun>(?i:option|choice|选项) ?#?|#)?(?P<bracket>[(\[])?"
    rf"(?P<label>[A-Za-z]|[0-9]{{1,3}})(?!{ALNUM}|'|\.[A-Za-z]\.)"
    r"(?P<closer>[)\]])?(?P<mark>[.:、]| - |,(?!\d))? ?"
)
_ORDINALS = ("first", "second", "third", "fourth", "fifth"), tuple("一二三四五")
_ORDINAL = re.compile(
    rf"({'|'.join(_ORDINALS[0])}) (?:option|choice|answer|one)\b|第([一二三四五1-9])[个项](?:选项)?",
    re.IGNORECASE,
)
# What may follow a label or a one-letter choice without making it a word or a quantity.
_STANDS_ALONE = re.compile(
    rf"$|[.,:/](?!\d)|[;!?)、]| ?(?:\(|[是和或与]|选项|正确|错误|不)| - (?!\d)"
    rf"| (?:is|and|n?or|because|since|as|seems|would)(?!{ALNUM})",
    re.MULTILINE,
)
_EXPLAINS = re.compile(r"$|because|since|this|that|it\b|explanation|reason|因为|解析", re.I | re.M)
_INSIDE_A_WORD = re.compile(rf"(?:\d[.,/:]|(?<!\w)[-.])(?=\d)|{ALNUM}['-](?={ALNUM})")
_WORD_GOES_ON = re.compile(rf"(?<={ALNUM})(?:{ALNUM}|-{ALNUM})|(?<=\d)[.,/:]\d")
_COMMON_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the of to in on at by for from with and or as is are was were be been it its they "
        "their this that these there has have do does will can i no yes not none all both one so",
    )
)


def content_words(text: str) -> set[str]:
    """The words of `text` that carry meaning, cut to a rough stem."""
    words = set(_WORD.findall(text.lower())) - _COMMON_WORDS
    return {re.sub(r"(?<=\w{3})(?:ing|ed|es|e|s)$", "", word) for word in words}


class Choices:
    """A question's choices, and the ways that a reply can name them."""

    def __init__(self, choices: Sequence[str]) -> None:
        texts = [plain(choice).replace("\n", " ").rstrip(".") for choice in choices]
        # Case is ignored, unless it is all that tells two choices apart ("Bb" and "bb").
        self._cased = len({text.lower() for text in texts}) < len(set(texts))
        self.texts = [self._fold(text) for text in texts]
        self._words = [content_words(text) for text in texts]
        self._forms = [
            (index, *form) for index, text in enumerate(self.texts) for form in _forms(text)
        ]
        self._longest = max(map(len, self.texts), default=0)

    def mentions(self, text: str) -> Iterator[Mention]:
        """The mentions in `text`, in order. Of two that start together the longer one counts."""
        end = 0
        for token in _TOKEN.finditer(text):
            at = token.start()
            if at < end or any(_INSIDE_A_WORD.match(text, at - n) for n in (2,) if at >= n):
                continue
            in_list = 0 < end <= at <= end + 16 and (
                not text[end:at].strip(" .") or JOINER.fullmatch(text, end, at) is not None
            )
            found = [self.text_at(text, at), self._label_at(text, at, in_list)]
            if mention := _longest([m for m in (*found, self._ordinal_at(text, at)) if m]):
                end = mention.end
                yield mention

    def text_at(self, text: str, at: int, after_label: bool = False) -> Mention | None:
        """The choice whose text starts at `at`, whole or cut off by the end of the reply."""
        rest = self._fold(text[at : at + self._longest + 2])
        found = []
        for index, form, weak in self._forms:
            end = at + len(form)
            if rest.startswith(form):
                alone = _STANDS_ALONE.match(text, end)
                if not _WORD_GOES_ON.match(text, end) and (alone or not weak):
                    found.append(Mention(at, end, frozenset({index})))
            elif rest and form.startswith(rest) and (after_label or _telling(rest)):
                # A whole choice of the same length comes first: "water" is not "water vapour".
                if rest not in self.texts:
                    found.append(Mention(at, len(text), frozenset({index})))
        return _longest(found)

    def _label_at(self, text: str, at: int, in_list: bool) -> Mention | None:
        match = _LABEL.match(text, at)
        if match is None:
            return None
        label, rest = match["label"], match.end()
        numbered = label.isdigit()
        index = int(label) - 1 if numbered else ord(label.upper()) - ord("A")
        if not 0 <= index < len(self.texts):
            return None
        lead = before(text, at)
        explicit = bool(match["noun"] or (match["closer"] and not lead[-1].isalnum()))
        placed = explicit or in_list or _NEW_SENTENCE.search(lead) or ANNOUNCED.search(lead)
        if not placed and not _AFTER_VERB.search(lead):
            return None
        marked = explicit or match["mark"]
        decimal = numbered and re.match(r"[.:]\d", text[match.end("label") : rest + 1])
        named = self.text_at(text, rest + text.startswith("(", rest), after_label=bool(marked))
        if named and index in named.choices:
            return Mention(at, named.end, frozenset({index}), labelled=True)
        if decimal:
            return None
        if named and (marked or (label.isupper() and label not in "AI")):
            return Mention(at, named.end, named.choices | {index}, labelled=True)
        end = match.end("closer" if match["closer"] else "label")
        if not explicit and not (_STANDS_ALONE.match(text, end) and (placed or label.isupper())):
            return None
        if (match["mark"] or match["closer"]) and not _EXPLAINS.match(text, rest):
            # Other words follow: a paraphrase, another choice, or the step of a numbered list.
            closest = self._closest(re.split(r"[\n.]", text[rest : rest + 200])[0])
            if closest and index not in closest:
                return Mention(at, end, closest | {index}, labelled=True)
            if not closest and numbered and not match["noun"] and not ANNOUNCED.search(lead):
                return None
        return Mention(at, end, frozenset({index}), labelled=True)

    def _ordinal_at(self, text: str, at: int) -> Mention | None:
        match = _ORDINAL.match(text, at)
        if match is None:
            return None
        word = (match[1] or match[2]).casefold()
        index = next((o.index(word) for o in _ORDINALS if word in o), None)
        index = int(word) - 1 if index is None else index
        if index >= len(self.texts):
            return None
        return Mention(at, match.end(), frozenset({index}), labelled=True)

    def _closest(self, text: str) -> frozenset[int]:
        """The choices that have the largest share of their words in `text`, if any has some."""
        words = content_words(text)
        shares = [len(words & own) / max(len(own), 1) for own in self._words]
        return frozenset(i for i, share in enumerate(shares) if share == max(shares) > 0)

    def _fold(self, text: str) -> str:
        # "İ" alone gets longer in lower case, which would shift every offset.
        return text if self._cased else text.replace("İ", "I").lower()


def _forms(text: str) -> Iterator[tuple[str, bool]]:
    """The spellings of a choice, each with whether it counts only where it stands alone."""
    if text:
        yield text, text.lower() in _COMMON_WORDS or re.fullmatch(r"[A-Za-z]", text) is not None
    if without_article := re.fullmatch(r"(?i:the|an?) (?!and |or |only)(.{3,})", text):
        yield without_article[1], without_article[1] in _COMMON_WORDS
    if without_unit := re.fullmatch(r"(-?\d[\d.,]*) ?[^\d\s.,][^\d\s]*", text):
        yield without_unit[1], True


def _telling(start: str) -> bool:
    """Whether the start of a choice is too long to end a reply by accident."""
    return len(content_words(start)) >= 3


def _longest(mentions: list[Mention]) -> Mention | None:
    """The longest of mentions that start together. A tie could mean any of them."""
    if not mentions:
        return None
    end = max(mention.end for mention in mentions)
    tied = [mention for mention in mentions if mention.end == end]
    choices = frozenset().union(*(mention.choices for mention in tied))
    return Mention(tied[0].start, end, choices, any(mention.labelled for mention in tied))
