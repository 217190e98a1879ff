"""The encoding passes, their executors and the cache. `lit_seq.build` is the public interface."""
