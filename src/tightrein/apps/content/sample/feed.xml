<?xml version="1.0" encoding="UTF-8"?>
<rss version="2.0">
  <channel>
    <title>示例生活周刊（虚构）</title>
    <link>https://example.com/</link>
    <item>
      <title>冷泡茶成了办公室里咖啡的新替代</title>
      <link>https://example.com/cold-brew</link>
      <description>茶叶 5 克加凉水 500 毫升，冷藏 6 小时即可，当天喝完。</description>
    </item>
    <item>
      <title>周末近郊徒步，新手从五公里开始</title>
      <link>https://example.com/hiking</link>
      <description>穿防滑的鞋，带足水，天黑前下山。</description>
    </item>
  </channel>
</rss>
