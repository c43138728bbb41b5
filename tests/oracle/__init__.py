"""Random studies with known potential outcomes, against which every public output is tested.

axes.py         the axes along which studies vary, and their pairwise cover
simulator.py    a random structural model, its population and its samples
tables.py       a sample as the DataFrame and the arguments that a user would pass
measures.py     weighted distributions: exact from a population, or estimated from a sample
estimands.py    each estimand as a formula of those distributions
study.py        one study: its table, its fit and its oracle
records.py      one reported number beside its true value, and the pass criteria
registry.py     the public outputs, their expected refusals, and the evaluation of a study
*_outputs.py    the readers of those outputs
consistency.py  pairs of outputs that describe one quantity

The first five do not import pstrat, and the others use only its public names.
"""
