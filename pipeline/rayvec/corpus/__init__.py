"""From users' input to the stream that trainers read.

    inputs -> read (text, tables, sessions) -> spool -> vocabulary -> encode -> phrases -> stream

`prepare.prepare` runs these stages, and `prepared.Corpus` is their result.
"""
