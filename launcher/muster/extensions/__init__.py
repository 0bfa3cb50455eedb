"""JIT extensions: built once per node, before the ranks start."""
