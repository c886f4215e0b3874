"""The records of a TensorBoard event file, read without TensorBoard, which would bring gRPC and a web server.

A file is a run of TFRecords, each an `Event` of tensorboard/compat/proto/event.proto.
"""

import re
import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from memtwin.errors import InputError

MAX_RECORD_BYTES = 256 * 2**20
_HEADER = struct.Struct("<QI")
_FLOAT, _DOUBLE, _STRING = 1, 2, 7


class Value(NamedTuple):
    time: float
    step: int
    tag: str
    content: float | str


def read_events(path: Path, wanted: re.Pattern[bytes], warnings: list[str]) -> Iterator[Value]:
    """The numbers and texts of those records in which `wanted` is found."""
    try:
        with path.open("rb") as file:
            while header := file.read(_HEADER.size):
                length, checksum = _HEADER.unpack(header.ljust(_HEADER.size))
                if len(header) == _HEADER.size and (length > MAX_RECORD_BYTES or checksum != _checksum(header[:8])):
                    raise ValueError
                record = file.read(min(length, MAX_RECORD_BYTES) + 4)
                if len(record) < length + 4:
                    warnings.append("An event file is cut off, as that of a run under way is. Its whole records count.")
                    return
                if wanted.search(record, 0, 256):
                    if int.from_bytes(record[-4:], "little") != _checksum(record[:-4]):
                        raise ValueError
                    yield from _values(record[:-4])
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, IndexError, struct.error):
        raise InputError(f"{path} is damaged, or is no TensorBoard event file. Copy it again, as binary.") from None


def _values(record: bytes) -> Iterator[Value]:
    event = dict(_fields(record))
    (time,) = struct.unpack("<d", event.get(1, bytes(8)))
    step = _varint(event.get(2, b"\0"), 0)[0]
    for value in (dict(_fields(entry)) for number, entry in _fields(event.get(5, b"")) if number == 1):
        content = struct.unpack("<f", value[2])[0] if 2 in value else _from_tensor(dict(_fields(value.get(8, b""))))
        if content is not None:
            yield Value(time, step, value.get(1, b"").decode(errors="replace"), content)


def _from_tensor(tensor: dict[int, bytes]) -> float | str | None:
    kind = _varint(tensor.get(1, b"\0"), 0)[0]
    if kind == _STRING:
        return tensor.get(8, b"").decode(errors="replace")
    if kind not in (_FLOAT, _DOUBLE):
        return None
    layout, listed = ("<f", 5) if kind == _FLOAT else ("<d", 6)
    return float(struct.unpack_from(layout, tensor.get(listed) or tensor.get(4, b""))[0])


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field of a protocol buffer, by its number, undecoded."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        match key & 7:
            case 0:
                length = _varint(message, at)[1] - at
            case 2:
                length, at = _varint(message, at)
            case fixed:
                length = 8 if fixed == 1 else 4
        yield key >> 3, message[at : at + length]
        at += length


def _varint(message: bytes, at: int) -> tuple[int, int]:
    number = 0
    for count in range(10):
        number |= (message[at + count] & 127) << 7 * count
        if message[at + count] < 128:
            return number, at + count + 1
    raise ValueError


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ 0x82F63B78 * (entry & 1) for entry in table]
    return table


def _checksum(content: bytes) -> int:
    """CRC-32C, masked as TFRecord has it."""
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in content:
        crc = table[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
