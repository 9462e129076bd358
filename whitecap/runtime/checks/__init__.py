"""The label check: does a picture show what its mask says?"""
