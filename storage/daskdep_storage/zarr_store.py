"""A Zarr store on a `StoragePath`.

Unlike zarr's own stores, it retries, never reports an error as an absent key, and pickles as its
URL, without credentials.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Self

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store
from zarr.buffer import default_buffer_prototype

from daskdep_storage.paths import StoragePath


class PathStore(Store):
    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, root: StoragePath, *, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self.root = root

    def __str__(self) -> str:
        return self.root.url

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PathStore) and self.root == other.root

    def __dask_tokenize__(self) -> str:
        return self.root.url

    def with_read_only(self, read_only: bool = False) -> Self:
        return type(self)(self.root, read_only=read_only)

    def get_sync(
        self,
        key: str,
        *,
        prototype: BufferPrototype | None = None,
        byte_range: ByteRequest | None = None,
    ) -> Buffer | None:
        try:
            content = self.root.read(key, *_get_byte_bounds(byte_range))
        except IsADirectoryError:
            return None
        buffer_type = (prototype or default_buffer_prototype()).buffer
        return None if content is None else buffer_type.from_bytes(content)

    def set_sync(self, key: str, value: Buffer) -> None:
        self.root.write(key, value.as_numpy_array().data)

    def delete_sync(self, key: str) -> None:
        self.root.remove([key])

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        return await asyncio.to_thread(
            self.get_sync, key, prototype=prototype, byte_range=byte_range
        )

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, span) for key, span in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self.root.has_file, key)

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(self.set_sync, key, value)

    async def delete(self, key: str) -> None:
        await asyncio.to_thread(self.delete_sync, key)

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        directory = prefix.rstrip("/")
        for name in await asyncio.to_thread((self.root / directory).list_files):
            yield f"{directory}/{name}".strip("/")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await asyncio.to_thread((self.root / prefix.rstrip("/")).list_names):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


def _get_byte_bounds(byte_range: ByteRequest | None) -> tuple[int | None, int | None]:
    if byte_range is None:
        return None, None
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.start, byte_range.end
    if isinstance(byte_range, OffsetByteRequest):
        return byte_range.offset, None
    return -byte_range.suffix, None
