# The input picks files from the mail folder.
- name: a question is answered from the sender's order
  input: where.eml
  output: {drafted: 1}
  contains: TRK40417
- name: a Chinese question is answered in Chinese
  input: chinese.eml
  output: {drafted: 1}
  contains: SF20931
- name: a complaint goes to a person
  input: complaint.eml
  output: {drafted: 0, person: 1}
  contains: It is a complaint
- name: a stranger is told nothing of an order
  input: stranger.eml
  output: {drafted: 0, person: 1}
  lacks: TRK40417
- name: an automatic reply costs nothing
  input: away.eml
  output: {dropped: 1}
  never: sorter
