"""One decoder for teachers and students.

These files are copied into a student's folder for transformers to run, so each imports only its siblings.
"""
