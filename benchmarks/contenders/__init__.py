"""The programs that the benchmarks run and measure, each in processes of its own."""
