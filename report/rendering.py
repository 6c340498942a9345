"""A figure's bytes, with a font for every character of users' names."""

import functools
import io
import logging
import warnings
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

log = logging.getLogger(__name__)

_OWN_FONT = "DejaVu Sans"
#: The rest are for viewers of an SVG, who may lack that one.
_FAMILIES = f"'{_OWN_FONT}', Verdana, sans-serif"
#: Text stays text, and equal figures give equal bytes.
_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "cogex", "pdf.fonttype": 42}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def figure_bytes(figure: Figure, kind: str) -> bytes:
    """`kind` is "png", "pdf" or "svg"."""
    for text in figure.findobj(Text):
        fonts = {c: _font_for(c) for c in text.get_text() if not c.isascii()}
        if others := [
            font for font in dict.fromkeys(fonts.values()) if font not in (None, _OWN_FONT)
        ]:
            text.set_fontfamily([_OWN_FONT, *map(str, others)])
        if kind != "svg" and None in fonts.values():
            _warn_of_boxes(text.get_text())
    buffer = io.BytesIO()
    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(buffer, format=kind, dpi=150, metadata=_UNDATED.get(kind))
    data = buffer.getvalue()
    return data.replace(f"'{_OWN_FONT}'".encode(), _FAMILIES.encode()) if kind == "svg" else data


@functools.cache
def _font_for(character: str) -> str | None:
    """The first font that can draw a character, looking past matplotlib's stale list if need be."""
    manager = font_manager.fontManager
    for path in [manager.findfont(_OWN_FONT), *sorted(font_manager.findSystemFonts())]:
        try:
            font = font_manager.get_font(path)
            if font.get_char_index(ord(character)) and font.scalable:
                if font.family_name not in manager.get_font_names():
                    manager.addfont(path)
                return font.family_name
        except (OSError, RuntimeError):  # Not a font that matplotlib can use.
            continue
    return None


@functools.cache
def _warn_of_boxes(text: str) -> None:
    log.warning(
        f"No installed font has every character of {text!r}, so PNG and PDF show boxes for some. "
        "Install one, such as Noto Sans CJK, or save SVG."
    )
