"""Streams a paused job's parameters and tables from its old shards to its new ones."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from aiops.client.cluster import Cluster
from aiops.client.parameters import Parameters
from aiops.client.pause import Pause
from aiops.client.reading import StateReader
from aiops.client.resizing.dealing import deal
from aiops.client.transfers import Transfers
from aiops.client.waiting import run_blocking
from aiops.client.window import Window
from aiops.client.writing import StateWriter
from aiops.protocol.pieces import Piece
from aiops.protocol.placement import Placement
from aiops.protocol.tables import TablePlacement


async def copy(pause: Pause, new: Cluster) -> None:
    """Each piece leaves as soon as it has come. A block that stays in its process is copied there,
    unless the job has replicas. It blocks."""
    old, shards = pause.cluster, len(new.channels)
    parameters = Parameters(old, Transfers(old))
    found = await parameters.find_all(await parameters.names())
    tables = [each for each in found if isinstance(each, TablePlacement)]
    dense = [each for each in found if not isinstance(each, TablePlacement)]
    places = {id: shard for shard, id in enumerate(ids_of(new))}
    stays = {shard: places[id] for shard, id in enumerate(ids_of(old)) if id in places}
    dealt = {each.id: each for each in deal(dense, stays, shards)}
    dealt |= {each.id: TablePlacement(each.id, each.table, shards) for each in tables}

    async with Window(new, pause.doing, pause.renew) as window, Window(new, pause.doing) as keeping:
        writer = StateWriter(window)
        for each in dealt.values():
            if isinstance(each, TablePlacement):
                op, fields = "place_table", {"table": each.id, **each.table.to_fields()}
            else:
                op, fields = "place_parameter", each.to_fields()
            for shard in {0, *each.blocks_by_shard}:
                await window.request(new.channels[shard], op, fields, 0)
        await window.wait_for_requests()

        async def write(source: Placement, piece: Piece) -> None:
            if not isinstance(target := dealt[source.id], TablePlacement):
                await writer.send_block("load_block", target, piece)
            elif piece.rows:
                await writer.send_rows(target, piece.rows)
            else:
                await writer.tell_all("finish_table", {"table": target.id, "progress": piece.meta})

        reader = StateReader(pause, lambda source, piece: run_blocking(write(source, piece)))
        for source in dense:
            target = dealt[source.id]
            for block in _mixed(source, target):
                owner = target.shards[block]
                if stays.get(source.shards[block]) == owner and new.settings.replicas != 2:
                    fields = {"param": source.id, "block": block, "from": old.route.job}
                    await pause.renew()
                    await keeping.request(new.channels[owner], "keep_block", fields, 0)
                else:
                    await reader.read_block(source, block)
        await reader.drain()
        for table in tables:
            await reader.read(table)
            await reader.drain()


def ids_of(cluster: Cluster) -> list[str]:
    return [channel.dialer.greeting.get("server", str) for channel in cluster.channels]


def _mixed(source: Placement, target: Placement) -> Iterator[int]:
    """Orders the blocks so that all servers have work all the time."""
    ways: dict[tuple[int, int], list[int]] = {}
    for block, way in enumerate(zip(source.shards, target.shards, strict=True)):
        ways.setdefault(way, []).append(block)
    turns = itertools.chain(*itertools.zip_longest(*ways.values()))
    return (block for block in turns if block is not None)
