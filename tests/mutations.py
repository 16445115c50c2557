"""Break the code on purpose, one way at a time, in a copy, and see that the tests notice: python -m tests.mutations"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# What is broken, the file, the text and its replacement, and the tests that should notice.
MUTATIONS = [
    ("an off-by-one cut", "boxes.py", "(index < extra)", "(index <= extra)", "cuts"),
    ("a wrong axis for o_proj", "families/mixers.py", '"o_proj": Row(Q)', '"o_proj": Column(Q)', "cuts"),
    (
        "a fused QKV in another order",
        "families/mixers.py",
        '"query_key_value": Column(Q, KV, KV, by=KV)',
        '"query_key_value": FUSED',
        "partial_sums",
    ),
    (
        "one layer's heads for all",
        "sharding/spec.py",
        "Attention(name, weights, model.of_layer(role))",
        "Attention(name, weights, model)",
        "config_sizes",
    ),
    ("sections that overlap", "sharding/attention.py", "start += count * size", "start += size", "rows"),
    (
        "KV heads on the wrong ranks",
        "sharding/attention.py",
        "position.tp * parts // layout.tp",
        "position.tp % parts",
        "cuts",
    ),
    (
        "gate and up swapped",
        "sharding/blocks.py",
        "return cut, range(self.width + cut.start, self.width + cut.stop)",
        "return range(self.width + cut.start, self.width + cut.stop), cut",
        "cuts",
    ),
    ("padding left unwritten", "core/templates.py", "template.add_fill(0, ", "template.add_fill(1, ", "cuts"),
    ("a dropped zero point", "kernels/csrc/factors.c", "has(w, ZERO) ? stride : 0", "0", "kernels"),
    (
        "a swapped nibble",
        "kernels/csrc/field.c",
        "bits == 4 && shift)",
        "bits == 4 && !shift)",
        "references -k producers",
    ),
    ("the low nibble first", "formats/bitsandbytes.py", "high_first=True", "high_first=False", "references -k bnb"),
    ("no nested offset", "kernels/csrc/factors.c", "* scale + offset", "* scale", "references -k bnb"),
    ("inverse scales that multiply", "formats/block_fp8.py", "divides=divides", "divides=False", "fp8"),
    ("one chunk's scales for all", "core/repack.py", "self._source_chunk * sizes[1]", "0", "fp8"),
    ("ties rounded up", "kernels/csrc/vectors.h", "_mm256_subs_epu16(low, is_even)", "low", "kernels"),
    ("AVX-512 ties rounded down", "kernels/csrc/avx512.c", " + (bits >> 16 & 1)", "", "kernels -k avx512"),
    (
        "an unchecked group index",
        "kernels/csrc/decode.c",
        "most > (length - 1) / size)",
        "most > length / size)",
        "kernels -k index",
    ),
    (
        "an unnoticed overflow",
        "kernels/csrc/decode.c",
        "w->bounded && from < to",
        "from < to",
        "kernels -k overflow",
    ),
    (
        "a global scale that multiplies",
        "formats/compressed_tensors.py",
        "global_divides=True",
        "global_divides=False",
        "references -k producers",
    ),
    (
        "GPTQ's minus one forgotten",
        "formats/gptq_awq.py",
        'less_one=layout == "gptq"',
        "less_one=False",
        "mixed_formats -k gptq",
    ),
    ("AWQ's order forgotten", "formats/gptq_awq.py", "interleaved=awq", "interleaved=False", "references -k awq"),
    ("an unchecked weight_shape", "checkpoint/find_weights.py", 'if source == "stored":', "if False:", "shapes"),
    (
        "a shape checked for one role only",
        "checkpoint/find_weights.py",
        "source, role.kind, role.module, role.leaf, id(role.cut))",
        "source)",
        "shapes",
    ),
    (
        "a skipped broadcast",
        "checkpoint/state_dicts.py",
        "comm.gather(own, dict[str, _HeldPart])",
        "[own]",
        "groups -k union",
    ),
    (
        "headers of copies not compared",
        "checkpoint/discovery.py",
        "digests[rank][name] != digests[first][name]",
        "False",
        "exchange -k differ",
    ),
    ("portions read from the wrong row", "core/portions.py", ' + table["top"] * table["pitch"]', "", "rounds"),
    (
        "a window's first columns taken",
        "core/windows.py",
        "starts[:, None] * field_bytes",
        "0 * field_bytes",
        "exchange",
    ),
    (
        "a changed object accepted",
        "storage/objects.py",
        "(entry.size, entry.version) != (self.size, self.version)",
        "entry.size != self.size",
        "remote -k changes",
    ),
    ("a shifted range accepted", "storage/hub.py", 'stated.startswith(f"bytes {span}/")', "True", "remote -k shifted"),
    ("an index that leads outside", "storage/folder.py", "if not is_inside(file)", "if not file", "files"),
    (
        "a stale local weight_shape",
        "core/repack.py",
        "written, shape = dst.shape[stack:]",
        "written, shape = piece.sources[0].shape",
        "packed -k word",
    ),
    (
        "words copied across a cut",
        "core/repack.py",
        "cuts = (start, into.start,",
        "cuts = (into.start,",
        "packed -k word",
    ),
    (
        "a stray bit in a repacked word",
        "kernels/csrc/repack.c",
        "word_bits, stream[k], k == 0 ||",
        "word_bits, stream[k] + (k == 0), k == 0 ||",
        "packed -k word",
    ),
    ("a stack's experts in one slot", "core/templates.py", "* table[:, _ACROSS_SOURCES]", "* 0", "programs -k random"),
    ("a shared chunk read into one place", "core/batching.py", " & (sharing == 1)", "", "programs -k shared"),
    (
        "shared bytes read directly",
        "core/sharing.py",
        "cuts_columns | (readers >= _MOST_READERS)",
        "readers < 0",
        "cold",
    ),
    (
        "repeats out of order",
        "deferred/queue.py",
        "if self._repeats.nbytes and self._repeats.writes.meets(dst, *addresses_of(dst)):",
        "if False:",
        "repeats",
    ),
    ("an expert's own shape ignored", "checkpoint/stored_weights.py", "if are_alike:", "if True:", "like_experts"),
    ("an expert's own scheme ignored", "checkpoint/stored_weights.py", "names))) > 1", "names))) < 1", "like_experts"),
    (
        "a regrid that the config lacks",
        "formats/compressed_tensors.py",
        "regrid_schemes(settings, grids)",
        "pass",
        "packed -k ways_out",
    ),
    (
        "a tensor's range from one tile",
        "quantize/shared_cells.py",
        "combine(total, part.to(total.device), out=total)",
        "total.copy_(part)",
        "quantizer -k bytes",
    ),
    (
        "a global scale for each of the fused modules",
        "quantize/global_scales.py",
        "(weight.fused_name, matrix, scale)",
        "(weight.name, matrix, scale)",
        "fusing -k global_scale",
    ),
    (
        "a tuning rounded to nearest",
        "quantize/fitting.py",
        "field, self._dither(tuned, best), release)",
        "field, None, release)",
        "tile_jobs -k plain_torch",
    ),
    (
        "thresholds that depend on the tile",
        "quantize/fitting.py",
        "given.seed + given.corner[ROWS]",
        "given.seed",
        "tile_jobs -k plain_torch",
    ),
    (
        "a tuned group that gets a new scale",
        "quantize/fitting.py",
        "is_within & (has_tuned_row[0] > 0)",
        "is_within & False",
        "tile_jobs -k plain_torch",
    ),
    (
        "a scale kept after its group has outgrown it",
        "quantize/fitting.py",
        "is_within & (has_tuned_row[0] > 0)",
        "has_tuned_row[0] > 0",
        "tile_jobs -k plain_torch",
    ),
    (
        "every row taken for tuned",
        "quantize/tuning.py",
        "excess = closeness - counts * luck",
        "excess = counts",
        "tile_jobs -k plain_torch",
    ),
    (
        "rows judged only by their band",
        "quantize/tuning.py",
        "return is_clear | ",
        "return ",
        "tile_jobs -k plain_torch",
    ),
    (
        "static scales checked only under the source's names",
        "exporting/prepared.py",
        "Matcher(checkpoint, options.rules, translation)",
        "Matcher(checkpoint, options.rules)",
        "stale_scales -k otherwise",
    ),
    ("a chunk's rows misplaced", "storage/dcp_files.py", "(start + int(skipped))", "start", "folders -k any_bytes"),
    (
        "a private group's keys left",
        "ranks/private_groups.py",
        "store.delete_key(key)",
        "pass",
        "recovery -k each_coll",
    ),
    ("a key left in the store", "ranks/rendezvous.py", "store.delete_key(_KEY)", "pass", "recovery -k alone"),
    ("a Triton offset dropped", "kernels/triton_decode.py", ' - setting(FIELD, "offset")', "", "gpu -k random"),
    (
        "a scratch buffer kept for backward",
        "training/packed_experts.py",
        "_Product.apply(inputs, multiply)",
        "multiply(inputs, False)",
        "pretrained -k harms",
    ),
]


def first_failure(copy, file, old, new, tests):
    path = copy / "shardload" / file
    text = path.read_text()
    assert text.count(old) == 1, f"{file} does not have {old!r} once"
    path.write_text(text.replace(old, new))
    if file.endswith(".c"):
        flags = ["-shared", "-fPIC", "-O1", "-w", "-ffp-contract=off", f"-I{sysconfig.get_paths()['include']}"]
        (built,) = copy.glob("shardload/kernels/_native*.so")
        subprocess.run(["gcc", *flags, *path.parent.glob("*.c"), "-o", built], check=True)
    topic, *options = tests.split()
    command = [sys.executable, "-m", "pytest", "-xq", *map(str, copy.glob(f"tests/*/test_{topic}.py")), *options]
    environment = os.environ | {"PYTHONPATH": str(copy), "COLUMNS": "200"}
    result = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    assert result.returncode not in (2, 4, 5), f"pytest did not run the tests of {tests!r}"
    return next((line for line in result.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))), None)


if __name__ == "__main__":
    survivors = 0
    for name, *mutation in MUTATIONS:
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        with tempfile.TemporaryDirectory() as folder:
            copy = shutil.copytree(
                ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*", "build", "__pycache__")
            )
            failure = first_failure(copy, *mutation)
        survivors += failure is None
        print(f"{name}: {failure or 'SURVIVED'}", flush=True)
    sys.exit(survivors)
