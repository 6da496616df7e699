"""The workload on each framework. A module gives `launch(sample)`, which yields a `Run`."""
