"""Reading runs: streams, figures and audits."""
