"""From a file on disk to its bytes, and from those to text."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from cogex.schemas.errors import QuestionsError
from cogex.schemas.reading import MAX_COMPRESSION, MAX_FILE_BYTES

log = logging.getLogger(__name__)

_MARKS = (
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    ("\ufeff".encode("gb18030"), "gb18030"),
)
_NON_ASCII = re.compile(r"[^\0-\x7f]+")
_SAMPLE = 2000  # Runs of characters outside ASCII that detection looks at.


def check_unpacked(size: int, packed: int, label: str) -> None:
    """Refuse a file that is, or unpacks to, more than the limits allow."""
    if size > MAX_FILE_BYTES:
        raise QuestionsError(
            f"{label} holds more than the limit of {MAX_FILE_BYTES >> 20} MiB. "
            "Split it into a folder of smaller files."
        )
    if size > max(2**25, MAX_COMPRESSION * packed):
        raise QuestionsError(
            f"{label} unpacks to more than the limit of {MAX_COMPRESSION} times its size. "
            "If it really holds questions, unpack it first."
        )


def read_bytes(path: Path, label: str) -> bytes:
    """The file's content, unpacked if it is gzip."""
    try:
        check_unpacked(size := path.stat().st_size, size, label)
        with path.open("rb") as file:
            if not file.peek(2).startswith(b"\x1f\x8b"):
                return file.read()
            content = bytearray()
            with gzip.open(file) as unpacked:
                while block := unpacked.read(2**22):
                    content += block
                    check_unpacked(len(content), file.tell(), label)
            return bytes(content)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise QuestionsError(f"{label} is a damaged gzip file ({error}). Fetch it again.") from None
    except OSError as error:
        raise QuestionsError(f"Cannot read {label}: {error.strerror}.") from None


def decode(content: bytes, label: str, encoding: str | None) -> str:
    """The text, with Unix line ends. A byte-order mark outranks `encoding`."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), encoding)
    if encoding is None and b"\0" in (head := content[:4096]):
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if min(even, odd) * 4 > max(even, odd) or even + odd < max(4, len(head) / 50):
            line = head.count(b"\n", 0, head.index(0)) + 1
            raise QuestionsError(
                f"{label}, line {line} holds a NUL byte, so the file is damaged or is not text. "
                "Save it again as UTF-8, or name its encoding with --encoding."
            )
        encoding = "utf-16-be" if even > odd else "utf-16-le"
    try:
        text = content.decode(encoding or "utf-8")
    except UnicodeError as error:
        if encoding or not (text := _decode_legacy(content, label)):
            line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
            raise QuestionsError(
                f"{label}, line {line}: this is not {encoding or 'UTF-8'} text. Save the file as "
                "UTF-8, or name its encoding with --encoding (such as cp1252, cp1251, gb18030, "
                "big5 or shift_jis)."
            ) from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _decode_legacy(content: bytes, label: str) -> str:
    """The text, if it is plausible in just one of Windows-1252 and GB18030; otherwise empty."""
    as_utf8 = "".join(run[0] for run in _runs(content.decode(errors="replace")))
    if as_utf8.count("\ufffd") * 2 <= len(as_utf8):
        return ""  # Mostly UTF-8, with damage or with a part pasted in from elsewhere.
    readings = {}
    for encoding, plausible in (("cp1252", _is_western), ("gb18030", _is_chinese)):
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if plausible(runs := _runs(text)):
            readings[encoding] = text, text[max(0, runs[0].start() - 10) : runs[0].start() + 15]
    if len(readings) > 1:
        both = " or ".join(f"--encoding {name} ({eg!r})" for name, (_, eg) in readings.items())
        raise QuestionsError(f"{label} is not UTF-8, and reads in two ways. Pass {both}.")
    for encoding, (text, example) in readings.items():
        log.warning(
            f"{label} is not UTF-8. It was read as {encoding}, which gives {example!r}; "
            "if that is wrong, pass --encoding."
        )
        return text
    return ""


def _runs(text: str) -> list[re.Match[str]]:
    return [run for _, run in zip(range(_SAMPLE), _NON_ASCII.finditer(text), strict=False)]


def _is_western(runs: list[re.Match[str]]) -> bool:
    """Accents and typographic marks come one or two at a time, and signs stay outside words."""

    def natural(run: re.Match[str]) -> bool:
        letters = [c for c in run[0] if c.isalpha() and c not in "ºª"]
        rest = run[0].strip("“”‘’„«»–—…\xa0¿¡")
        return len(rest) <= 1 or (len(rest) <= 3 and "".join(letters) == rest and _in_word(run))

    return sum(map(natural, runs)) >= 0.8 * len(runs) > 0


def _is_chinese(runs: list[re.Match[str]]) -> bool:
    """Nearly all characters are in everyday use, and few stand alone inside a Latin word."""
    chars = "".join(run[0] for run in runs if len(run[0]) > 1 or not _in_word(run) or _sign(run))
    common = len(chars.encode("gb2312", "ignore")) // 2 + sum(map(chars.count, "—–·"))
    return common >= 0.8 * sum(len(run[0]) for run in runs) > 0


def _sign(run: re.Match[str]) -> bool:
    return not run[0].isalpha()


def _in_word(run: re.Match[str]) -> bool:
    return any(run.string[i : i + 1].isalpha() for i in (run.start() - 1, run.end()))
