app: inspection
# All of this data is invented, and the photo is drawn by code.
history:
  path: history.csv           # or an Excel workbook, or a SQLite database
  # sheet: defects            # if several sheets or tables have the columns
  # columns: {defect: Fault}  # a header that is none of the usual ones
  # dates: dmy                # how to read 01/02/2026
standards:
  path: standards.csv
photos: photos                # a request names a photo in this folder
reports: reports

# What a run with no input works on. For a month, ask: Top defects of 2026-11
request: A bracket from line 2 has a split beside the weld, crack length 0.32 cm. Photo drawn-crack.png

# Other spellings of a name. A report uses the one in its own language.
spellings:
  Bracket: [支架]
  Housing: [外壳]
  Line 1: [1号线, 一号线]
  Line 2: [2号线, 二号线]
  crack: [裂纹]
  scratch: [划伤, 划痕]
  burr: [毛刺]
  dent: [凹坑]
  crack length: [裂纹长度]
  scratch depth: [划伤深度, 划痕深度]
  burr height: [毛刺高度]
  wall thickness: [壁厚]

# model: deepseek:deepseek-flash
# vision_model: openai:gpt-4o-mini   # without one, the report says that the photo was not read
# schedule: {cron: "0 8 1 * *", zone: Asia/Shanghai, input: Top defects of last month}
