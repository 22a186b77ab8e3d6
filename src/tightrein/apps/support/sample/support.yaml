app: support
policies: policies  # a folder of documents, in each language that you serve
shop: .tightrein/shop.db  # SQLite; a new one is filled with invented orders

# model: deepseek:deepseek-v4-pro  # runs the lost-parcel agent
# cheap_model: deepseek:deepseek-flash  # classifies, extracts and checks passages
# budget: {cost: ¥0.50}  # for each message
# language: zh  # by default, the customer's
