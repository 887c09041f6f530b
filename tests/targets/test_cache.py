"""The disk cache of compiled programs."""

import logging
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

from jaxval.targets.cache import compile_cache, prune_cache
from tests import support

JITTED = "import jax\nkernel = jax.jit(lambda x: {})\n"
NEG = ("run", "--op", "neg", "--dtype", "int32")


class CacheTest(support.TestCase):
    def setUp(self):
        self.home = self.folder()
        self.cache = self.home / "cache"

    def run_kernel(self, body, *arguments, **environment):
        (self.home / "mine.py").write_text(JITTED.format(body))
        return self.run_again(*arguments, **environment).returncode

    def run_again(self, *arguments, **environment):
        command = (*NEG, "--suite", "acl", "--workers", 1, "--kernel", "mine:kernel", *arguments)
        environment |= {"JAXVAL_CACHE_DIR": str(self.cache), "PYTHONDONTWRITEBYTECODE": "1"}
        return support.cli(*command, cwd=self.home, **environment)

    def entries(self):
        return set(self.cache.glob("*/*/*-cache"))

    def test_entries_are_reused_but_never_after_an_edit_or_other_flags(self):
        self.assertEqual(self.run_kernel("-x"), 0)
        first = self.entries()
        self.assertNotEmpty(first)
        self.assertEqual((self.run_kernel("-x"), self.entries()), (0, first))
        self.assertEqual(self.run_kernel("-x", XLA_FLAGS="--xla_cpu_enable_fast_math=true"), 0)
        self.assertLen(self.entries(), 2 * len(first))
        self.assertEqual(self.run_kernel("~x"), 1)

    def test_runs_at_once_replace_damaged_entries_without_a_word(self):
        self.run_kernel("-x")
        for entry in self.entries():
            entry.write_bytes(entry.read_bytes()[:50])
        with ThreadPoolExecutor() as pool:
            both = list(pool.map(lambda _: self.run_again(), "ab"))
        self.assertEqual([(done.returncode, done.stderr) for done in both], [(0, "")] * 2)
        self.assertGreater(min(entry.stat().st_size for entry in self.entries()), 50)

    def test_no_cache_writes_nothing(self):
        self.assertEqual((self.run_kernel("-x", "--no-cache"), self.entries()), (0, set()))

    def test_two_runs_at_once_under_a_limit_of_nothing(self):
        self.enter_context(
            mock.patch.dict("os.environ", JAXVAL_CACHE_DIR=str(self.cache), JAXVAL_CACHE_MB="0")
        )
        command = [sys.executable, "-m", "jaxval", *NEG, "--workers", "1"]
        both = [
            subprocess.Popen(command, cwd=support.ROOT, stdout=subprocess.DEVNULL) for _ in "ab"
        ]
        self.assertEqual([process.wait() for process in both], [0, 0])
        self.assertEmpty(self.entries())

    def test_pruning_keeps_the_newest_entries(self):
        folder = self.cache / "compiled" / "machine"
        folder.mkdir(parents=True)
        for age in range(3):
            (folder / f"{age}-cache").write_bytes(bytes(400_000))
            os.utime(folder / f"{age}-cache", (100 - age, 100 - age))
        with mock.patch.dict("os.environ", JAXVAL_CACHE_DIR=str(self.cache), JAXVAL_CACHE_MB="1"):
            prune_cache()
        self.assertEqual({entry.name for entry in self.entries()}, {"0-cache", "1-cache"})


class EntryTest(support.TestCase):
    def setUp(self):
        self.cache = self.folder()
        self.enter_context(mock.patch.dict("os.environ", JAXVAL_CACHE_DIR=str(self.cache)))
        # Another test file may still hold a run open.
        self.enter_context(compile_cache(False))
        self.assertEqual(self.hits(2), 0)
        (self.entry,) = self.cache.glob("*/*/*-cache")

    def hits(self, *factors):
        """Runs a program for each factor, and counts those that came from the disk."""
        events = []

        def listen(event, **_):
            events.append(event)

        jax.monitoring.register_event_listener(listen)
        self.addCleanup(jax.monitoring.unregister_event_listener, listen)
        with compile_cache(True):
            for factor in factors:
                product = jax.jit(lambda x, by=factor: x * by)(np.int32(3))
                self.assertEqual(product.item(), 3 * factor)
        return events.count("/jax/compilation_cache/cache_hits")

    @parameterized.named_parameters(
        ("empty", lambda content: b""),
        ("cut", lambda content: content[:100]),
        ("zeroed", lambda content: bytes(len(content))),
        ("no_program", lambda content: zlib.compress(b"a sound archive of something else")),
    )
    def test_a_damaged_entry_costs_one_compile_and_spares_the_others(self, damage):
        self.hits(5)
        self.entry.write_bytes(damage(self.entry.read_bytes()))
        self.assertEqual([self.hits(2, 5), self.hits(2, 5)], [1, 2])

    def test_the_log_of_jax_shows_what_the_user_asked_for(self):
        log = logging.getLogger("jax._src.compiler")
        before = log.level, list(log.filters)
        with self.assertLogs("jax", logging.WARNING) as logs, jax.log_compiles():
            self.hits(2)
        self.assertIn("cache hit", "".join(logs.output))
        with mock.patch.object(log, "callHandlers") as shown:
            self.hits(2, 5)
        shown.assert_not_called()
        self.assertEqual((log.level, log.filters), before)

    @parameterized.parameters(0o777, 0o1777, 0o770, 0o755)
    def test_a_folder_that_was_open_to_others_starts_afresh(self, mode):
        self.entry.parent.chmod(mode)
        self.assertEqual([self.hits(2), self.hits(2)], [0, 1])
        self.assertEqual(self.entry.parent.stat().st_mode & 0o777, 0o700)

    def assert_left_alone(self, folder):
        with self.assertWarnsRegex(UserWarning, "without its cache: .* not private"):
            self.assertEqual(self.hits(2, 5), 0)
        with mock.patch.dict("os.environ", JAXVAL_CACHE_MB="0"):
            prune_cache()
        self.assertEqual([entry.name for entry in folder.iterdir()], [self.entry.name])

    def test_a_folder_of_another_user_is_left_alone(self):
        folder, me = self.entry.parent, os.geteuid() + 1
        folder = folder.rename(folder.with_name(f"{me}-{folder.name.partition('-')[2]}"))
        with mock.patch("os.geteuid", return_value=me):
            self.assert_left_alone(folder)

    def test_a_link_in_place_of_the_folder_is_left_alone(self):
        elsewhere = self.entry.parent.rename(self.folder() / "elsewhere")
        self.entry.parent.symlink_to(elsewhere)
        self.assert_left_alone(elsewhere)

    @absltest.skipUnless(sys.platform == "linux", "needs /proc")
    def test_a_folder_that_is_swapped_in_during_a_run_is_not_used(self):
        planted = self.entry.parent.rename(self.cache / "planted")
        with compile_cache(True):
            self.entry.parent.rename(self.cache / "checked")
            planted.rename(self.entry.parent)
            self.assertEqual([self.hits(2), self.hits(2)], [0, 1])

    def test_a_cache_that_the_user_has_set_up_stays_in_charge(self):
        theirs = self.folder()
        jax.config.update("jax_compilation_cache_dir", str(theirs))
        self.assertEqual([self.hits(2), self.hits(2)], [0, 1])
        self.assertEqual([entry.name for entry in theirs.iterdir()], [self.entry.name])

    def test_a_folder_that_cannot_be_made_costs_only_the_cache(self):
        with mock.patch.dict("os.environ", JAXVAL_CACHE_DIR=str(self.entry)):
            self.assertEqual([self.hits(2), self.hits(2)], [0, 0])


if __name__ == "__main__":
    absltest.main()
