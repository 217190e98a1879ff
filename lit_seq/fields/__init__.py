"""Fields convert columns to the entries of a batch. docs/custom-fields.md shows how to add a field type."""

from lit_seq.fields.aligned import AlignedField
from lit_seq.fields.base import EncodeOptions, Field, FieldEncoder, FitInputs, TokenFrequencies
from lit_seq.fields.categorical import CategoricalEncoder, CategoricalField
from lit_seq.fields.chars import Chars
from lit_seq.fields.chat import Chat
from lit_seq.fields.encoded_chunk import EncodedChunk, RecordError
from lit_seq.fields.field_encoders import FieldEncoders
from lit_seq.fields.frames import Frames
from lit_seq.fields.ids import Ids
from lit_seq.fields.label import Label
from lit_seq.fields.numbers import Numbers
from lit_seq.fields.passthrough import Passthrough
from lit_seq.fields.preference import Preference
from lit_seq.fields.sequence import SequenceField
from lit_seq.fields.tags import Tags
from lit_seq.fields.text import Text
from lit_seq.fields.text_encoder import TextEncoder
from lit_seq.fields.text_list import TextList
from lit_seq.fields.tokenization.pretokenization import dictionary_encode, flatten_lists, split_words

__all__ = [
    "AlignedField",
    "CategoricalEncoder",
    "CategoricalField",
    "Chars",
    "Chat",
    "EncodeOptions",
    "EncodedChunk",
    "Field",
    "FieldEncoder",
    "FieldEncoders",
    "FitInputs",
    "Frames",
    "Ids",
    "Label",
    "Numbers",
    "Passthrough",
    "Preference",
    "RecordError",
    "SequenceField",
    "Tags",
    "Text",
    "TextEncoder",
    "TextList",
    "TokenFrequencies",
    "dictionary_encode",
    "flatten_lists",
    "split_words",
]
