app: scaffold
project: project            # the folder with manage.py
copy_to: scaffold-project   # apply to a copy; delete this line to change the project itself
requirement: A note has a text of up to 200 characters. Anyone can list the notes as JSON.
mends: 2                    # rounds of mending before it gives up
# name: notes               # a new or existing app; else the model names a new one
# python: project/.venv/bin/python
# env: {SECRET_KEY: for-tests-only}   # stand-ins, since the sandbox has no .env
# exclude: [uploads]        # more to keep out of the sandbox
# model: deepseek:deepseek-flash
# budget: {cost: 0.10}
