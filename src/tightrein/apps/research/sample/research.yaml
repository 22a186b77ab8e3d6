app: research
topic: cloud kettles            # an invented market; `tightrein run research "your topic"` overrides it
folder: sources                 # your own text, Markdown, HTML, PDF and Word files
results: 3                      # of one search
facts: 3                        # asked for in each part; the default is 8
steps: 4                        # model calls for each part; the default is 8
out: reports

# To search the web, as well as the folder or in its place:
# search: {engine: searxng, url: "http://localhost:8888"}
# search: {engine: tavily, key: "${TAVILY_API_KEY}"}
# search: {engine: bocha, key: "${BOCHA_API_KEY}"}
# model: deepseek:deepseek-flash
# budget: {cost: 0.50}
