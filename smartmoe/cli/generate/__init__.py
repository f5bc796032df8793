"""What `smartmoe generate` does.

session.py      checks the input, loads the model, and prints the answers
prompts.py      reads prompts from a file or the keyboard, and turns them into tokens
completion.py   samples the texts on all ranks
"""
