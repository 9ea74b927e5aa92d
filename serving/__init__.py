"""Running bundles: runtimes, engines, verification, Triton and its client."""
