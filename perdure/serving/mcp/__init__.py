"""Agents as the tools of a Model Context Protocol server.

A call is a run, and so is a task. Nothing is kept in memory, so any replica serves any request.
"""
