"""Damage of one bit."""


def flip(path, offset, mask=4):
    data = bytearray(path.read_bytes())
    data[offset] ^= mask
    path.write_bytes(data)


def flip_block(archive, journal, number):
    block = archive.history().journal(journal).blocks[number]
    flip(archive.path / block.file, block.offset + block.length // 2)
