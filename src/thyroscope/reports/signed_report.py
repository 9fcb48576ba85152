"""Render a case's diagnosis, history and evidence as an A4 PDF."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import matplotlib
from reportlab import rl_config
from reportlab.lib import colors
from reportlab.lib.pagesizes import A4
from reportlab.lib.styles import ParagraphStyle
from reportlab.lib.units import mm
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import pdfmetrics
from reportlab.pdfbase.cidfonts import UnicodeCIDFont
from reportlab.pdfbase.ttfonts import TTFont
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Flowable, KeepTogether, Paragraph, SimpleDocTemplate, Spacer, Table

from thyroscope.classes import NEEDS_REVIEW, RISK_OF_MALIGNANCY, format_patch_label, format_slide_label
from thyroscope.nuclei.adequacy import ADEQUACY_CAVEAT
from thyroscope.reading.assessment import ADEQUACY_CRITERION, format_sentence
from thyroscope.reading.evidence import IMAGE_ASPECT_RATIO, ImageFiles, ReportImage, SlideEvidence
from thyroscope.reading.frames import select_scale_bar
from thyroscope.reading.sign_offs import CaseHistory, CaseStatus, SignOff

_MARGIN = 15 * mm
# A frame has 6 points of padding on each side.
_WIDTH = A4[0] - 2 * _MARGIN - 12
_GUTTER = 4 * mm
_IMAGE_WIDTH = (_WIDTH - _GUTTER) / 2
_FONT, _BOLD_FONT = "DejaVuSans", "DejaVuSans-Bold"
# DejaVu has no East Asian scripts. Every PDF viewer provides these fonts.
_CHARACTERS_BY_CID_FONT = {
    "HYGothic-Medium": "\uac00-\ud7af\u3130-\u318f",
    "HeiseiKakuGo-W5": "\u3000-\u30ff\uff00-\uffef",
    "STSong-Light": "\u4e00-\u9fff",
}
_GRAY = colors.HexColor("#555555")
_BODY = ParagraphStyle("body", fontName=_FONT, fontSize=9, leading=12.5, spaceAfter=2)
_SMALL = ParagraphStyle("small", _BODY, fontSize=7.5, leading=10, textColor=_GRAY)
_STRONG = ParagraphStyle("strong", _BODY, fontName=_BOLD_FONT)
_WARNING = ParagraphStyle("warning", _STRONG, textColor=colors.HexColor("#b3261e"))
_HEADING = ParagraphStyle("heading", _STRONG, fontSize=11, leading=14, spaceBefore=12, spaceAfter=4, keepWithNext=True)
_DIAGNOSIS = ParagraphStyle("diagnosis", _STRONG, fontSize=19, leading=24, spaceAfter=4)
_SUGGESTION = ParagraphStyle("suggestion", _BODY, backColor=colors.HexColor("#f0f1f3"), borderPadding=4, spaceBefore=6)
_TABLE_STYLE: list[Any] = [
    ("VALIGN", (0, 0), (-1, -1), "TOP"),
    ("LEFTPADDING", (0, 0), (-1, -1), 0),
    ("RIGHTPADDING", (0, 0), (-1, -1), 0),
]
_WARNINGS_BY_STATUS = {
    CaseStatus.DISCORDANT: "The readers disagree.",
    CaseStatus.SLIDES_CHANGED: "The specimen has a slide or a scan that this diagnosis does not cover.",
}


def render_signed_report(
    identifiers: Mapping[str, str],
    history: CaseHistory,
    slides: Sequence[SlideEvidence],
    slide_titles: Sequence[str],
    files: ImageFiles,
) -> bytes:
    """Return the PDF of a case. Without a diagnosis in `history`, it is marked as a draft.

    Args:
        identifiers: The patient and specimen by title.
        history: The case's sign-offs.
        slides: The evidence of each slide.
        slide_titles: The name to print for each of `slides`.
        files: The images of `slides`.
    """
    _configure_reportlab()
    identifiers = {**identifiers, "Slides" if len(slides) > 1 else "Slide": ", ".join(slide_titles)}
    titled_slides = list(zip(slide_titles, slides, strict=True))
    story = [
        _create_paragraph("Thyroid fine-needle cytology", _SMALL),
        _create_paragraph("   ·   ".join(f"{title}: {name}" for title, name in identifiers.items())),
        *_build_diagnosis(history),
        *_build_adequacy(titled_slides),
        *_build_images(titled_slides, files),
        *_build_suggestions(titled_slides),
        *_build_history(history.entries),
    ]

    def draw_footer(canvas: Canvas, document: SimpleDocTemplate) -> None:
        text = (
            f"Page {document.page}. {' · '.join(identifiers.values())[:90]}. Thyroscope: for research, not diagnosis."
        )
        footer = _create_paragraph(text, _SMALL)
        footer.wrapOn(canvas, _WIDTH, _MARGIN)
        footer.drawOn(canvas, _MARGIN + 6, 0.4 * _MARGIN)

    buffer = io.BytesIO()
    margins: dict[str, Any] = {f"{side}Margin": _MARGIN for side in ("left", "right", "top", "bottom")}
    document = SimpleDocTemplate(buffer, pagesize=A4, title="Cytology report", invariant=True, **margins)
    document.build(story, onFirstPage=draw_footer, onLaterPages=draw_footer)
    return buffer.getvalue()


@cache
def _configure_reportlab() -> None:
    rl_config.useA85 = 0  # That encoding of each image is slow, and larger.
    for name in (_FONT, _BOLD_FONT):
        pdfmetrics.registerFont(TTFont(name, Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")))
    for name in _CHARACTERS_BY_CID_FONT:
        pdfmetrics.registerFont(UnicodeCIDFont(name))


def _create_paragraph(text: str, style: ParagraphStyle = _BODY) -> Paragraph:
    """Return `text` as plain text, with its line breaks."""
    markup = escape(text).replace("\n", "<br/>")
    for font, characters in _CHARACTERS_BY_CID_FONT.items():
        markup = re.sub(f"[{characters}]+", rf'<font name="{font}">\g<0></font>', markup)
    return Paragraph(markup, style)


def _build_diagnosis(history: CaseHistory) -> Iterator[Flowable]:
    yield _create_paragraph("Diagnosis", _HEADING)
    if not history.entries:
        yield _create_paragraph("Draft: not signed", _DIAGNOSIS)
        return
    diagnosis, *second_readings = history.current_entries
    yield _create_paragraph(f"Bethesda {format_slide_label(diagnosis.category)}", _DIAGNOSIS)
    if diagnosis.comment:
        yield _create_paragraph(diagnosis.comment)
    verb = "Signed" if diagnosis is history.entries[0] else "Amended"
    yield _create_paragraph(f"{verb} by {diagnosis.format_signature()}", _STRONG)
    for entry in second_readings:
        yield _create_paragraph(f"Second reading: {format_slide_label(entry.category)}, by {entry.format_signature()}")
    if warning := _WARNINGS_BY_STATUS.get(history.status):
        yield _create_paragraph(warning, _WARNING)
    mean, low, high = RISK_OF_MALIGNANCY[diagnosis.category]
    yield _create_paragraph(
        f"Published risk of malignancy: {mean}% ({low} to {high}%; adults, The Bethesda System, 2023).",
        _SMALL,
    )


def _build_adequacy(slides: Sequence[tuple[str, SlideEvidence]]) -> Iterator[Flowable]:
    rows = [
        [_create_paragraph(text, _SMALL) for text in ("Slide", "Adequacy", "All groups", "Nuclei", "Blood", "Blur")]
    ]
    for title, slide in slides:
        texts = [title, "Cells were not counted", "", "", "", ""]
        if cells := slide.assessment.cellularity:
            texts[1:4] = cells.describe_adequacy(), f"{cells.group_count:,}", f"{cells.nucleus_count:,}"
            texts[4:] = f"{cells.blood_fraction:.0%}", f"{cells.blurred_fraction:.0%}"
        rows.append(list(map(_create_paragraph, texts)))
    widths = [_WIDTH * fraction for fraction in (0.26, 0.37, 0.11, 0.1, 0.08, 0.08)]
    yield _create_paragraph("Adequacy and quality", _HEADING)
    yield Table(rows, widths, style=[*_TABLE_STYLE, ("LINEBELOW", (0, 0), (-1, -1), 0.3, colors.lightgrey)])
    yield Spacer(0, 3)
    yield _create_paragraph(
        f"{ADEQUACY_CRITERION} {ADEQUACY_CAVEAT} Blood is a fraction of the stained area, and blur of the nuclei.",
        _SMALL,
    )


def _build_images(slides: Sequence[tuple[str, SlideEvidence]], files: ImageFiles) -> Iterator[Flowable]:
    images = [(title if len(slides) > 1 else "", image) for title, slide in slides for image in slide.images]
    for index, pair in enumerate(batched(images, 2)):
        cells = [[_ScaledImage(image, files[image.file]), *_build_caption(title, image)] for title, image in pair]
        table = Table(
            [[cells[0], "", cells[1:] and cells[1]]], [_IMAGE_WIDTH, _GUTTER, _IMAGE_WIDTH], style=_TABLE_STYLE
        )
        heading = "Images pinned by the reader" if pair[0][1].is_pinned else "Cell groups, selected automatically"
        yield table if index else KeepTogether([_create_paragraph(heading, _HEADING), table])


def _build_caption(slide_title: str, image: ReportImage) -> Iterator[Flowable]:
    label = image.reader_label and f"labeled {format_patch_label(image.reader_label)}"
    yield Spacer(0, 2)
    yield _create_paragraph(", ".join(filter(None, [slide_title, image.title, label])), _STRONG)
    fields = [f"{title} {value}" for title, value in image.measurements.items()]
    fields.append(f"x {image.frame.center.x:.0f}, y {image.frame.center.y:.0f} px")
    yield _create_paragraph(" · ".join(field.replace(" ", "\xa0") for field in fields), _SMALL)


def _build_suggestions(slides: Sequence[tuple[str, SlideEvidence]]) -> Iterator[Flowable]:
    yield _create_paragraph("Automatic assessment (not the diagnosis)", _HEADING)
    for title, slide in slides:
        assessment = slide.assessment
        lines = [f"{title}: {assessment.describe_category()}"]
        if probabilities := assessment.probabilities:
            values = ", ".join(f"{format_slide_label(name)} {value:.0%}" for name, value in probabilities.items())
            lines.append("Probabilities, not reliable on this slide: " * (assessment.category == NEEDS_REVIEW) + values)
        lines += [f"• {format_sentence(reason.text)}" for reason in assessment.reasons]
        lines += [f"• {image.title}: {image.prediction}." for image in slide.images if image.prediction]
        lines += [f"Model: {assessment.model}"] if assessment.model else []
        yield _create_paragraph("\n".join(lines), _SUGGESTION)
        yield Spacer(0, 6)


def _build_history(entries: Sequence[SignOff]) -> Iterator[Flowable]:
    if len(entries) > 1:
        yield _create_paragraph("History", _HEADING)
        for entry in entries:
            category = format_slide_label(entry.category)
            yield _create_paragraph(f"{entry.kind}: {category}. {entry.format_signature()}", _STRONG)
            yield _create_paragraph(entry.comment)


class _ScaledImage(Flowable):
    """An image that fits a column, with a scale bar if its size is known."""

    def __init__(self, image: ReportImage, content: bytes) -> None:
        super().__init__()
        self._reader = ImageReader(io.BytesIO(content))
        self._width_um = image.width_um
        aspect_ratio = image.frame.width / image.frame.height
        self.width = _IMAGE_WIDTH * min(1, aspect_ratio / IMAGE_ASPECT_RATIO)
        self.height = self.width / aspect_ratio

    def draw(self) -> None:
        canvas = self.canv
        canvas.drawImage(self._reader, 0, 0, self.width, self.height)
        if self._width_um:
            scale_bar = select_scale_bar(self._width_um)
            length = scale_bar.fraction * self.width
            canvas.setFillColor(colors.white)
            canvas.rect(4, 4, length + 8, 17, stroke=0, fill=1)
            canvas.setFillColor(colors.black)
            canvas.rect(8, 7, length, 2, stroke=0, fill=1)
            canvas.setFont(_FONT, 7)
            canvas.drawCentredString(8 + length / 2, 12, scale_bar.text)
