"""The formats that one quantized number can take. A new kind is a file here and a row of `ELEMENTS`."""

from ptq_cli.formats.elements.base import ElementFormat
from ptq_cli.formats.elements.codebook import CODEBOOKS, Codebook, CodebookFormat
from ptq_cli.formats.elements.integer import IntFormat
from ptq_cli.formats.elements.minifloat import E2M1, E4M3, E5M2
from ptq_cli.formats.elements.nonlinear import IQ4

__all__ = [
    "CODEBOOKS",
    "E2M1",
    "E4M3",
    "E5M2",
    "ELEMENTS",
    "FP8_DTYPES",
    "IQ4",
    "Codebook",
    "CodebookFormat",
    "ElementFormat",
    "IntFormat",
]

ELEMENTS = {
    element.name: element for element in (*map(IntFormat, range(2, 9)), E4M3, E5M2, E2M1, IQ4, *CODEBOOKS.values())
}
FP8_DTYPES = {element.byte_dtype: element for element in (E4M3, E5M2)}
