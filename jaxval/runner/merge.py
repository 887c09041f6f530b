"""Joins the shards of a run."""

from collections.abc import Iterator, Sequence

from jaxval.core.encoding import JsonObject
from jaxval.core.errors import require
from jaxval.core.result import Result
from jaxval.runner.stored import StoredRun, differences, distinct

# CI jobs land on whichever machines are free. Each shard's own is kept under `workers`.
_OF_THE_MACHINE = ("device", "versions", "flags")


def merged_header(shards: Sequence[StoredRun]) -> JsonObject:
    """Refuses shards that do not make up one whole run."""
    first = shards[0]
    for shard in shards:
        require(shard.header["settings"].get("shard"), f"{shard.folder} was not run with --shard")
        ignored = ("cases", "settings.shard", "device.name", "versions.python")
        changes = differences(first.header, shard.header, ignored)
        require(
            not changes,
            f"{first.folder} and {shard.folder} are of different runs:\n  " + "\n  ".join(changes),
        )
        found, due = sum(1 for _ in shard.results()), shard.header["cases"]
        require(
            found == due,
            f"{shard.folder} has {found} of {due} results: finish its run with --resume",
        )
    numbers = sorted(tuple(shard.header["settings"]["shard"]) for shard in shards)
    count = numbers[0][1]
    require(
        count == len(numbers) and numbers == [(i + 1, count) for i in range(count)],
        f"each of shards 1 to {count} is needed once, but these are "
        + ", ".join(f"{index}/{of}" for index, of in numbers),
    )
    for _ in merged_results(shards):
        pass  # a doubled case is refused before anything is written
    return first.header | {
        "cases": sum(shard.header["cases"] for shard in shards),
        "settings": first.header["settings"] | {"shard": None},
        "workers": dict(worker for shard in shards for worker in _workers(shard)),
    }


def merged_results(shards: Sequence[StoredRun]) -> Iterator[Result]:
    return distinct((result for shard in shards for result in shard.results()), "the merged run")


def _workers(shard: StoredRun) -> Iterator[tuple[str, JsonObject]]:
    name = f"shard {shard.header['settings']['shard'][0]}"
    yield name, {key: shard.header[key] for key in _OF_THE_MACHINE}
    for worker, environment in shard.header.get("workers", {}).items():
        yield f"{name}, {worker}", environment
