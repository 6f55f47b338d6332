"""Cyclic redundancy checks. None is zero for an all-zero body, which is what silence decodes to."""

import binascii
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Crc:
    """CRC-16/CCITT-FALSE or CRC-32, appended to the bytes that it covers."""

    byte_count: Literal[2, 4]
    byte_order: Literal["big", "little"]

    def append_checksum(self, body: bytes) -> bytes:
        """Return `body` followed by its checksum.

        Args:
            body: The bytes to protect.
        """
        checksum = binascii.crc_hqx(body, 0xFFFF) if self.byte_count == 2 else binascii.crc32(body)
        return body + checksum.to_bytes(self.byte_count, self.byte_order)

    def extract_body(self, packet: bytes) -> bytes | None:
        """Return the body of a packet, or None if its checksum does not match.

        Args:
            packet: A body followed by its checksum.
        """
        body = packet[: -self.byte_count]
        return body if self.append_checksum(body) == packet else None
