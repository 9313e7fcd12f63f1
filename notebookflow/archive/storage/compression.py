"""Compressing blocks and summaries. None may expand past a limit, for a stranger's few bytes can claim gigabytes.

What would pass the limit is stored uncompressed, so the reader refuses nothing that the writer wrote.
"""

from __future__ import annotations

import struct
import zlib

import pyarrow as pa

EXPANDED_BYTES_MAX = 64 << 20
EXPANSION_MAX = 16  # Anything may grow this many times, however large it is.

# The places of fields in the FlatBuffers tables of Arrow's Message.fbs.
_MESSAGE_HEADER, _BATCH_BUFFERS, _BATCH_COMPRESSION = 2, 2, 3


def _limit(stored_bytes: int) -> int:
    return max(EXPANDED_BYTES_MAX, EXPANSION_MAX * stored_bytes)


def _too_large(stored_bytes: int) -> pa.ArrowInvalid:
    return pa.ArrowInvalid(f"{stored_bytes:,} compressed bytes expand past their limit of {_limit(stored_bytes):,}")


def deflate(data: bytes) -> bytes:
    stored = zlib.compress(data, 1)
    return stored if len(data) <= _limit(len(stored)) else zlib.compress(data, 0)


def inflate(stored: bytes) -> bytes:
    stream, limit = zlib.decompressobj(), _limit(len(stored))
    data = stream.decompress(stored, limit + 1)
    if len(data) > limit:
        raise _too_large(len(stored))
    if not stream.eof:
        raise zlib.error("a section is cut short")
    return data


def compress_block(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream(pa.system_memory_pool())
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as stream:
        stream.write_batch(batch)
    _, message = pa.ipc.MessageReader.open_stream(sink.getvalue())
    stored = message.serialize()
    return stored if _expanded_bytes(message) <= _limit(len(stored)) else batch.serialize()


def read_block(stored: pa.Buffer, schema: pa.Schema) -> pa.RecordBatch:
    """The rows of a block, compressed or not."""
    message = pa.ipc.read_message(stored)
    # Version 4 had another way to declare compression.
    if message.type != "record batch" or message.metadata_version != pa.ipc.MetadataVersion.V5:
        raise pa.ArrowInvalid("a block is not a record batch of Arrow's version 5")
    if _expanded_bytes(message) > _limit(len(stored)):
        raise _too_large(len(stored))
    batch = pa.ipc.read_record_batch(message, schema)
    batch.validate(full=True)  # A stranger's archive can have good checksums over bad offsets.
    return batch


def _expanded_bytes(message: pa.ipc.Message) -> int:
    """What Arrow would allocate to decompress it: each buffer starts with its length. pyarrow has no call for this."""
    header, body = message.metadata.to_pybytes(), message.body or b""
    try:
        batch = _child(header, _number("<I", header, 0), _MESSAGE_HEADER)
        if not (batch and _child(header, batch, _BATCH_COMPRESSION)):
            return 0
        buffers = _child(header, batch, _BATCH_BUFFERS)
        places = struct.iter_unpack("<QQ", header[buffers + 4 : buffers + 4 + 16 * _number("<I", header, buffers)])
        return sum(max(0, _number("<q", body, offset)) for offset, length in places if length)
    except (struct.error, OverflowError):
        raise pa.ArrowInvalid("a block's buffers lie outside it") from None


def _child(header: bytes, table: int, place: int) -> int:
    """Where the table or vector in a table's field starts, or 0 if the field is absent."""
    fields, slot = table - _number("<i", header, table), 4 + 2 * place
    offset = _number("<H", header, fields + slot) if slot < _number("<H", header, fields) else 0
    return offset and table + offset + _number("<I", header, table + offset)


def _number(layout: str, data: bytes | pa.Buffer, offset: int) -> int:
    return int(struct.unpack_from(layout, data, offset)[0])
