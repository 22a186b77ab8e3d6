"""The report's frame and fixed words."""

# By part: its heading, the words of its first search, and what the agent is to find.
FRAME = {
    "en": {
        "market": ("Market", "market size growth", "the market's size, growth and segments"),
        "players": ("Players", "companies market share", "the main companies and their shares"),
        "products": ("Product comparison", "products price comparison", "the main products, with prices and features"),
        "trends": ("Trends", "trends forecast", "the trends and forecasts"),
    },
    "zh": {
        "market": ("市场概况", "市场规模 增长", "市场规模、增速和细分"),
        "players": ("主要玩家", "企业 市场份额", "主要企业及其份额"),
        "products": ("产品对比", "产品 价格 对比", "主要产品的价格和特点"),
        "trends": ("发展趋势", "趋势 预测", "趋势和预测"),
    },
}

WORDS = {
    "en": {
        "task": "Topic: {}\nFind: {}.\nWrite in {}.",
        "language": "the topic's language",
        "title": "Research report: {}",
        "about": "Written on {}. A figure is verified only if two independent sources state it. A quote is one source.",
        "columns": "| Product | Findings |",
        "unverified": "Unverified",
        "mark": "(unverified)",
        "disputes": "Sources disagree",
        "nothing": "Nothing was found that a source bears out.",
        "budget": "This part ran out of budget ({}), so it may be incomplete.",
        "failed": "The model did not finish this part ({}), so it may be incomplete.",
        "dropped": "Statements left out because no page bears them out: {}.",
        "problems": "Not searched or not read",
        "sources": "Sources",
        "undated": "undated",
        "copy": "a near copy of source {}",
        "saved": "Saved as {}",
    },
    "zh": {
        "task": "主题：{}\n请查找：{}。\n用{}写。",
        "language": "中文",
        "title": "调研报告：{}",
        "about": "写于 {}。少于两个独立来源的数字列为待核实。引文只代表一个来源。",
        "columns": "| 产品 | 要点 |",
        "unverified": "待核实",
        "mark": "（待核实）",
        "disputes": "来源说法不一",
        "nothing": "没有找到有来源支持的内容。",
        "budget": "本部分预算已用完（{}），内容可能不全。",
        "failed": "模型未能完成本部分（{}），内容可能不全。",
        "dropped": "因找不到原文依据而略去的陈述：{} 条。",
        "problems": "未能搜索或读取",
        "sources": "来源",
        "undated": "未注明日期",
        "copy": "与来源 {} 基本相同",
        "saved": "已保存为 {}",
    },
}
