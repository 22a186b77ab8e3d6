app: digest
name: batteries             # what has been sent is remembered under this name
title: Battery news
feeds:                      # files, or http(s) addresses of RSS, Atom and JSON feeds
  - grid.rss
  - lab.atom
  - town.json
  # - https://example.com/feed.xml
# opml: subscriptions.opml  # a feed reader's export
days: 36500                 # how far back a first run looks; remove it for real feeds, and it is 3

keywords: [battery, batteries, storage]     # an item needs one of these...
exclude: [sponsored]                        # ...and none of these; then the cheap model judges it
interests: batteries and electricity storage

folder: digests             # Markdown and HTML
# channels:
#   team: ${TEAM_ROBOT}     # a Feishu, DingTalk, WeCom or Slack robot's address, or any webhook
#   mail: ${DIGEST_MAIL}    # mailtos://USER:PASSWORD@example.com?smtp=smtp.example.com&to=me@example.com
# schedule: {cron: "0 8 * * *", zone: Asia/Shanghai}    # under `tightrein serve`
