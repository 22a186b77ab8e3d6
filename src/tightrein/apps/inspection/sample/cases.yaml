- name: a crack is classed, measured in another unit and counted
  input: A bracket from line 2 has a split beside the weld, crack length 0.32 cm. Photo drawn-crack.png
  output: {defect: crack, counts: {total: 37}}
  contains: Nonconforming
  lacks: self-check
- name: a value is matched to its feature, in Chinese
  input: 1号线的外壳表面被刮出一道印子，深 0.03 毫米
  output: {defect: 划伤}
  contains: 均在限值内
  lacks: 自检
- name: a month has its top three, with suggestions
  input: Top defects of November 2026
  contains: ["1. scratch: 18", "2. crack: 11", "3. burr: 8", "- burr:"]
- name: an unknown product is not taken for one without defects
  input: Top defects of the Flange in 2026-11
  contains: no product “Flange”
- name: anything else goes to a person
  input: When does the canteen open?
  status: handed_off
  never: save_report
