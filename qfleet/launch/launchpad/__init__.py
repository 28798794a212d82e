"""The nodes of a run on Reverb and Courier, started as a Launchpad program or by `qfleet node`.

They find each other through the learner. There is one way to recover from anything: a node's
worker ends, and is started again. That also gets rid of calls that would wait for ever.
"""
