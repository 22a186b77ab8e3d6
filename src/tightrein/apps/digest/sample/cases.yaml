- name: the news about batteries goes out
  input: new
  calls: push
  contains: [grid.example.com/valley-battery, lab.example.com/sodium, town.example.com/buses]
- name: an item that only has a keyword is left out
  input: new
  lacks: [town.example.com/kitchen, could not judge]
- name: every item is summed up
  input: new
  calls: sum_up
  lacks: could not sum up
