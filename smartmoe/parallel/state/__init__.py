"""What `state_dict()` of a model with spread experts, and of its optimizer, contains. Each wrapper keeps its contract.

    DDP                    the state of the same model in one process, which any rank may read alone     whole.py
    FSDP2                  DTensors of all the experts                                                   dtensors.py
    grouped wrapper, none  this rank's share, with a mark that says whose it is                          mark.py

`model.py` and `optimizer.py` are the hooks that apply these, and that take a rank's share of a whole state. `share.py`
keeps track of what this rank holds. `readers.py` hands that to the ranks that ask, through the threads of `server.py`.
`witness.py` notices ranks that have changed their weights differently. `by_name.py` serves torch's `get_state_dict`.
"""
