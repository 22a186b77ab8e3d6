- name: a figure that two sites state is verified, and the others are marked
  input: cloud kettles
  calls: [search, read, save]
  matches: '(?m)^[^-|>#\n].*\$48 million[^(\n]*\\\[.*; '
  contains: [Nimbus, Sources disagree, unverified, undated]
  lacks: [Nothing was found, left out]
- name: a topic that the sources do not cover gets no figures
  input: 月球奶酪
  contains: 没有找到有来源支持的内容
  lacks: [million, "## 来源", 略去]
