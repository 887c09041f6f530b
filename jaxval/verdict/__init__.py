"""Decides whether one output is right, and if not, why not.

Everything calls `judge.judge`. It does these steps in order:

1. `contract.checked_arrays` checks the number, types, shapes and dtypes of the outputs.
2. `comparison.compare_outputs` cuts the call into blocks and gets the enclosure of each.
   It calls `elements.compare_elements` on every block.
3. `assessment` grades an output within its bounds, since a pass under a wide bound does not count,
   and there asks the `second` judge. For any other, `location` says where the wrong elements lie.
4. `matching.Matcher` finds the named arithmetics that give these very codes.
5. `diagnosis.Diagnoser` looks for a likely cause, by repeating step 2 under each suspect.
   Those of codes are in `integer`. `trading` repeats steps 2 and 3 under each trade of precision.

Before that, `outcomes` makes the blank result that `judge` fills in, or fills it in from an
exception if the kernel gave no output. Afterwards, `agreement` drops the causes that the kernel's
other failures do not bear out, and `core.grounds` says whether all the results together are ok.
"""
