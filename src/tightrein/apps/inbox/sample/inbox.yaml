app: inbox
address: help@shop.example.com
name: Sample Tea Shop
# All that a reply may say besides the sender's own orders.
notes: Parcels take 3 to 5 working days. Unopened tea can be returned within 30 days.
orders: {path: orders.csv}  # or .xlsx, or a SQLite file

folder: mail    # .eml files
outbox: outbox  # approved replies are written here, and nothing is sent

# For a real mailbox, put these in place of folder: and outbox:
# imap: {host: imap.example.com, password: "${MAIL_PASSWORD}"}
# smtp: {host: smtp.example.com, password: "${MAIL_PASSWORD}"}
# notify: "${TEAM_CHAT}"            # told of each mail that goes to a person
# schedule: {cron: "*/5 * * * *"}   # under `tightrein serve`
# model: deepseek:deepseek-flash
# budget: {cost: 0.50}
