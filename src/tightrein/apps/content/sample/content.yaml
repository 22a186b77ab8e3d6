app: content
samples: posts  # up to three of your own posts, a file each
sources:
  - file: feed.xml
  - file: hot.json
    titles: data.list.word  # the path to a hot-search list's titles
  # - url: https://example.com/feed.xml
keywords: [茶, 咖啡, 徒步]  # a topic needs one of these
exclude: [事故]
limits: {title: 20, body: 1000, tags: 10, banned: [最便宜, 根治]}
covers:
  pictures: pictures  # your own; one whose name has a word of the post comes first
  # api: {url: "https://api.openai.com/v1", key: "${OPENAI_API_KEY}", model: gpt-image-1, per_day: 5}

# With no site, a run ends at the draft. With one, log in first: tightrein run content.yaml:login
# site:
#   profile: ~/.tightrein/xiaohongshu
#   selectors: my-selectors.yaml  # by default the untried ones for Xiaohongshu
# watch:
#   hours: 24
#   rules:
#     - {keywords: [退款, 投诉, 合作]}  # to a person
#     - {keywords: [教程, 怎么做], notes: video, reply: 步骤在视频的后半段}
#     - {keywords: [教程, 怎么做], notes: image, reply: 步骤都写在正文里}
# schedule: {cron: "0 9 * * *", zone: Asia/Shanghai}
