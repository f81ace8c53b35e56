"""Benchmarks of eagerlayout against stock eager, manual channels-last and torch.compile.

python -m bench              whole models, training and inference
python -m bench.jobs         whole jobs, with their libraries and optimizers
python -m bench.kernels      fusible blocks against copy bandwidth
python -m bench.conv_sweep   convolutions in each layout
python -m bench.dynamic      work whose sizes change on every step
python -m bench.paired       whole models on a host whose speed drifts
python -m bench.chart        a chart of the first command's results
"""
