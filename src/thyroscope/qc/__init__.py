"""Quality control: focal plane selection, pen ink, decoding errors and patch reliability.

The blur check is in `models/appearance.py`, because it runs on the device with the network. Blood and adequacy are in
`nuclei/`.

To add a per-patch quality check, follow `ink.py`:

1. Write the check in a module of this package, as a function of an `ImageOps` and a batch of patches.
2. Call it in `_measure_stain` (`inference/pipeline.py`), and store its values in a new field of `BagBatch`
   (`preprocessing/batches.py`).
3. Copy that field to a column of the result's patch table in `inference/slides.py`, next to `ink`.
4. For evaluation to apply the check too, store the column in `datasets/extraction.py` and select it in
   `inference/specimens.py`, next to `ink`.
5. Add the column to `flag_unreliable_by_cause` in `qc/reliability.py`, with a default for results that lack it.
   Flagged patches then no longer count toward a category.
"""
